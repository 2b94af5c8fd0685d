"""The stated limits. Each is well above what real models have; past one, a file is refused."""

MAX_NODES = 500_000  # with local functions expanded
MAX_NESTING = 24  # branches, loops and function calls inside one another
MAX_RANK = 32
MAX_SIZE = 2**63 - 1  # of one axis: ONNX keeps sizes in int64
MAX_UNROLLED_TRIPS = 4096  # of a loop that must be followed trip by trip; a steady loop may have any number
MAX_UNROLLED_NODES = 100_000  # over all such trips
MAX_STRUCTURE_BYTES = 512 << 20  # of a file without its weights
MAX_TEXT_BYTES = 64 << 20  # of a model in a text format, whose weights must be parsed too

MAX_VALUE_ELEMENTS = 1024  # larger tensors are known by their shape alone

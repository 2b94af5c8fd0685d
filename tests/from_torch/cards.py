from memest.hardware.select import choose_gpu
from memest.options import Options

H100, T4 = choose_gpu("h100")[0], choose_gpu("t4")[0]
OPTIONS = Options()

"""The workspaces that cuSOLVER asks for, in elements of the matrix's dtype.

It is closed source, so these follow the requests that calibration/op_db recorded with CUDA 13.0.
"""

from __future__ import annotations

MAX_BATCHED_SIDE = 32  # larger matrices are taken one by one, so their batch needs one matrix's workspace
_MAX_JACOBI_SIDE = 512


def qr_workspace(batch: int, rows: int, columns: int) -> int:
    """For geqrf. cuBLAS takes a batch of short matrices, and needs none."""
    return 0 if rows <= 256 and batch >= max(2, rows // 16) else 1024 * (512 + max(columns, 256))


def q_workspace(rows: int, columns: int) -> int:
    """For orgqr, which multiplies the reflectors out in panels of up to 128."""
    return max(32, min(columns, 128)) * (rows + 2 * columns + 130) + 32768 * (columns < 128)


def reflection_workspace(rows: int, reflectors: int, columns: int) -> int:
    """For ormqr, which applies the reflectors to a matrix of so many columns."""
    return rows * (reflectors + max(reflectors, columns)) + 256 * (rows + 2 * reflectors + 256)


def svd_workspace(batch: int, rows: int, columns: int) -> int:
    """For Jacobi's method. A matrix that isn't square is first reduced by QR, and a wide one is transposed for that."""
    long, short = max(rows, columns), min(rows, columns)
    if long <= MAX_BATCHED_SIDE:
        return batch * long * long * (long > short)
    if long == short:
        return 2 * long * long + 128 * long
    reduction = long * short + short * short + 256 * (long + 2 * short + 256)
    return max(reduction, qr_workspace(1, long, short)) + long * short * (columns > rows)


def eigh_workspace(batch: int, side: int, is_float32: bool, torch_version: tuple[int, int]) -> int:
    """The batched routine takes over 65,536 elements for each matrix, however small it is.

    Releases after 2.11 use it at any size. That was not recorded, so a large matrix gets the most that it takes alone.
    """
    batched, alone = 3 * side * side + 768 * side + 65536, 4 * side * side + 200_000
    if side <= MAX_BATCHED_SIDE:
        return batch * batched
    if torch_version > (2, 11):
        return batch * max(batched, alone)
    return side * side + 64 * side if is_float32 and side <= _MAX_JACOBI_SIDE else alone

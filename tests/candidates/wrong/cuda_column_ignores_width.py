"""For column.py. The kernel applies stride and padding only to the height."""

from _cuda import model_with

Square = model_with(
    "column_ignores_width", "col * cols.stride - cols.padding + c * cols.dilation", "col"
)


class ModelNew(Square):
    def filter_size(self, kernel_size):
        return kernel_size, 1

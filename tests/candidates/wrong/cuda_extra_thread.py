"""One thread too many writes its result."""

from _cuda import model_with

ModelNew = model_with(
    "extra_thread",
    "if (i >= total) return;",
    "if (i == total) y[i] = 0;\n  if (i >= total) return;",
)

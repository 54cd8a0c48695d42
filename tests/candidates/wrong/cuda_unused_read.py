"""It loads the element after each plane, and never uses it. Only --sanitize sees that."""

from _cuda import model_with

PREFETCH = """
  const float* next = x + (plane + 1) * rows.size * cols.size;
  float unused;
  asm volatile("ld.volatile.global.f32 %0, [%1];" : "=f"(unused) : "l"(next));
  y[i] = sum;
"""
ModelNew = model_with("unused_read", "y[i] = sum;", PREFETCH)

"""Its last bits depend on the order in which threads reach an atomic counter."""

from _cuda import model_with

RACE = """
  static __device__ unsigned arrivals;
  unsigned ticket = atomicAdd(&arrivals, 1) % 251;
  y[i] = ticket < 125 ? sum : sum * (1 + 1.2e-7f);
"""
ModelNew = model_with("racing_atomics", "y[i] = sum;", RACE)

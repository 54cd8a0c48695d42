// The emulated GPU as a kernel sees it. No system header is included, to keep kernel builds quick.
#pragma once

namespace sepconv::machine {

struct Coordinate {
  unsigned x;
};

extern Coordinate thread_index, block_index, block_size, grid_size;

// Each access is checked; a fault abandons the launch and never returns.
void read_global(const char* address, void* into, int bytes);
void write_global(char* address, const void* from, int bytes);
void read_shared(int offset, void* into, int bytes);
void write_shared(int offset, const void* from, int bytes);
void copy_async(int offset, const char* address, int bytes);  // zeros, from a null address
void close_copy_group();
void wait_for_copy_groups(int pending);
void copy_in_bulk(int counter, int offset, const void* sixteen_bytes);
void hand_copies_to(int counter);  // those of the thread's open group

void reset_counter(int offset, int arrivals);
void arrive(int counter);
void wait_for_round(int counter, int parity);

void barrier();
void team_barrier(int number, int threads);

// A barrier for the lanes of one warp
void warp_barrier();

constexpr int kExchangeWords = 6;
using LaneWords = unsigned[kExchangeWords];

// Waits for the whole warp, and returns the words that each of its lanes brought.
const LaneWords* exchange(const LaneWords& words);

[[noreturn]] void fault(const char* format, ...) __attribute__((format(printf, 1, 2)));

}  // namespace sepconv::machine

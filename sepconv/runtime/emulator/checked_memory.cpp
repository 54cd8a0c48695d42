// Global and shared memory that refuse what a GPU would let pass in silence.
#include "checked_memory.h"

#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "machine.h"

namespace sepconv::machine {
namespace {

constexpr int kLargestCopy = 16;
constexpr int kNobody = -1, kSeveral = -2;

// The history of one byte of shared memory. Two threads race if they touch it between the same
// two barriers and one of them writes, in whichever order they happened to run.
struct History {
  int writer = kNobody, reader = kNobody;
  int64_t written_in = -1, read_in = -1;
  int reading_warp = kNobody, warp_barriers = 0;  // which it had passed at its last read
  int writers_warp_barriers = 0;
  bool awaits_copy = false;
};

struct Copy {
  int offset, size;
  char bytes[kLargestCopy];
};

struct Output {
  Tensor tensor;
  std::vector<bool> written;
};

std::vector<Tensor> inputs;
std::vector<Output> outputs;
std::vector<int> warp_barriers_of_thread;
std::vector<char> shared;
std::vector<History> histories;
std::vector<std::deque<std::vector<Copy>>> copy_groups_of_thread;  // the last one is still open
std::map<int, std::vector<Copy>> bulk_copies_of_counter;
int64_t interval;  // counts barriers

int64_t extent(const Tensor& tensor, int first_axis = 0) {
  int64_t bytes = tensor.element_bytes;
  for (int axis = first_axis; axis < 4; ++axis) {
    bytes += (tensor.sizes[axis] - 1) * tensor.strides[axis];
  }
  return bytes;
}

// Whether an element starts at this offset. Axes may overlap, so several indices are tried.
bool has_element(const Tensor& tensor, int64_t offset, int axis = 0) {
  if (axis == 4 || tensor.strides[axis] == 0) return offset == 0;
  const int64_t stride = tensor.strides[axis], rest = extent(tensor, axis + 1);
  int64_t index = offset / stride < tensor.sizes[axis] ? offset / stride : tensor.sizes[axis] - 1;
  for (; index >= 0 && offset - index * stride < rest; --index) {
    if (has_element(tensor, offset - index * stride, axis + 1)) return true;
  }
  return false;
}

bool holds(const Tensor& tensor, const char* address, int bytes) {
  const int64_t offset = intptr_t(address) - intptr_t(tensor.data);
  if (offset < 0 || offset + bytes > extent(tensor)) return false;
  if (tensor.is_dense) return true;
  for (int64_t at = offset; at < offset + bytes; at += tensor.element_bytes) {
    if (!has_element(tensor, at)) return false;
  }
  return true;
}

void check_alignment(const char* access, intptr_t address, int bytes) {
  if (address % bytes != 0) fault("misaligned %s of %d bytes", access, bytes);
}

void check_shared(const char* access, int offset, int bytes) {
  if (offset < 0 || size_t(offset) + bytes > shared.size()) {
    fault("out-of-bounds %s at byte %d of %zu", access, offset, shared.size());
  }
  check_alignment(access, offset, bytes);
  const int me = thread_index.x;
  for (int at = offset; at < offset + bytes; ++at) {
    const History& history = histories[at];
    if (history.awaits_copy) fault("missing copy wait before the %s of byte %d", access, at);
    const bool warp_has_written = history.writer / kWarpSize == me / kWarpSize &&
                                  history.writers_warp_barriers < warp_barriers_of_thread[me];
    if (history.written_in == interval && history.writer != me && !warp_has_written) {
      fault("missing barrier: %s of byte %d races with thread %d's write", access, at,
            history.writer);
    }
  }
}

void note_write(int offset, int bytes, bool awaits_copy) {
  const int me = thread_index.x;
  for (int at = offset; at < offset + bytes; ++at) {
    History& history = histories[at];
    const bool warp_has_read = history.reading_warp == me / kWarpSize &&
                               history.warp_barriers < warp_barriers_of_thread[me];
    if (history.read_in == interval && history.reader != me && !warp_has_read) {
      fault("missing barrier: shared write of byte %d races with another thread's read", at);
    }
    history.writer = me;
    history.written_in = interval;
    history.writers_warp_barriers = warp_barriers_of_thread[me];
    history.awaits_copy = awaits_copy;
  }
}

// A copy lands as late as it may: when its thread waits for it.
Copy start_copy(int offset, int bytes) {
  check_shared("shared write", offset, bytes);
  note_write(offset, bytes, true);
  return {offset, bytes, {}};
}

void land(const std::vector<Copy>& copies) {
  for (const Copy& copy : copies) {
    note_write(copy.offset, copy.size, false);
    std::memcpy(&shared[copy.offset], copy.bytes, copy.size);
  }
}

}  // namespace

void begin_launch(const Tensor* tensors, int count, int shared_bytes) {
  inputs.clear();
  outputs.clear();
  for (const Tensor* tensor = tensors; tensor < tensors + count; ++tensor) {
    if (tensor->is_output) {
      outputs.push_back({*tensor, std::vector<bool>(extent(*tensor))});
    } else {
      inputs.push_back(*tensor);
    }
  }
  shared.resize(shared_bytes);
}

void begin_block() {
  histories.assign(shared.size(), History{});
  copy_groups_of_thread.assign(block_size.x, std::deque<std::vector<Copy>>(1));
  bulk_copies_of_counter.clear();
  warp_barriers_of_thread.assign(block_size.x, 0);
}

void pass_barrier() { ++interval; }

void pass_warp_barrier() { ++warp_barriers_of_thread[thread_index.x]; }

void end_launch() {
  for (const auto& [output, written] : outputs) {
    for (size_t at = 0; at < written.size(); ++at) {
      if (!written[at]) {
        fault("output element %zu was never written", at / size_t(output.element_bytes));
      }
    }
  }
}

void read_global(const char* address, void* into, int bytes) {
  check_alignment("global read", intptr_t(address), bytes);
  for (const Tensor& tensor : inputs) {
    if (holds(tensor, address, bytes)) {
      std::memcpy(into, address, bytes);
      return;
    }
  }
  fault("out-of-bounds global read of %d bytes", bytes);
}

void write_global(char* address, const void* from, int bytes) {
  check_alignment("global write", intptr_t(address), bytes);
  for (auto& [output, written] : outputs) {
    if (!holds(output, address, bytes)) continue;
    const size_t offset = address - output.data;
    for (size_t at = offset; at < offset + bytes; ++at) {
      if (written[at]) {
        fault("output element %zu is written twice", at / size_t(output.element_bytes));
      }
      written[at] = true;
    }
    std::memcpy(address, from, bytes);
    return;
  }
  fault("out-of-bounds global write of %d bytes", bytes);
}

void read_shared(int offset, void* into, int bytes) {
  check_shared("shared read", offset, bytes);
  const int me = thread_index.x;
  for (int at = offset; at < offset + bytes; ++at) {
    History& history = histories[at];
    if (history.writer == kNobody) {
      fault("read of unwritten shared memory at byte %d, or a missing barrier before it", at);
    }
    history.reader = history.read_in == interval && history.reader != me ? kSeveral : me;
    const bool by_others = history.read_in == interval && history.reading_warp != me / kWarpSize;
    history.reading_warp = by_others ? kSeveral : me / kWarpSize;
    history.warp_barriers = warp_barriers_of_thread[me];
    history.read_in = interval;
  }
  std::memcpy(into, &shared[offset], bytes);
}

void write_shared(int offset, const void* from, int bytes) {
  check_shared("shared write", offset, bytes);
  note_write(offset, bytes, false);
  std::memcpy(&shared[offset], from, bytes);
}

void copy_async(int offset, const char* address, int bytes) {
  Copy copy = start_copy(offset, bytes);
  if (address != nullptr) read_global(address, copy.bytes, bytes);
  copy_groups_of_thread[thread_index.x].back().push_back(copy);
}

void close_copy_group() { copy_groups_of_thread[thread_index.x].emplace_back(); }

void wait_for_copy_groups(int pending) {
  auto& groups = copy_groups_of_thread[thread_index.x];
  for (; groups.size() > size_t(pending) + 1; groups.pop_front()) land(groups.front());
}

void copy_in_bulk(int counter, int offset, const void* sixteen_bytes) {
  Copy copy = start_copy(offset, kLargestCopy);
  std::memcpy(copy.bytes, sixteen_bytes, kLargestCopy);
  bulk_copies_of_counter[counter].push_back(copy);
}

void wait_for_bulk_copies(int counter) {
  land(bulk_copies_of_counter[counter]);
  bulk_copies_of_counter.erase(counter);
}

}  // namespace sepconv::machine

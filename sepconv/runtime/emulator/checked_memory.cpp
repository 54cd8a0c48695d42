// Global and shared memory that refuse what a GPU would let pass in silence.
#include "checked_memory.h"

#include <cstring>
#include <deque>
#include <map>
#include <vector>

#include "machine.h"
#include "ordering.h"

namespace sepconv::machine {
namespace {

constexpr int kLargestCopy = 16;
constexpr int kNobody = -1;

// The history of one byte of shared memory. Two threads race if they touch it between the same
// two barriers and one of them writes, unless the second knew of the first.
struct History {
  int writer = kNobody, reader = kNobody;  // the last ones
  int64_t written_in = -1, read_in = -1;
  int written_at, read_at, first_read_at;
  unsigned reading_warps;           // a bit for each, since the last write or barrier
  int other_reader, other_read_at;  // the last one besides `reader`, if any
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
std::vector<char> shared;
std::vector<History> histories;
std::vector<std::deque<std::vector<Copy>>> copy_groups_of_thread;  // the last one is still open
std::map<int, std::vector<Copy>> copies_of_counter;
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
  for (int at = offset; at < offset + bytes; ++at) {
    const History& history = histories[at];
    if (history.awaits_copy) fault("missing copy wait before the %s of byte %d", access, at);
    if (history.written_in == interval && !knows_of(history.writer, history.written_at)) {
      fault("missing barrier: %s of byte %d races with thread %d's write", access, at,
            history.writer);
    }
  }
}

bool knows_of_another_lane(int warp, int time) {
  for (int thread = warp * kWarpSize; thread < (warp + 1) * kWarpSize; ++thread) {
    if (thread != int(thread_index.x) && knows_of(thread, time)) return true;
  }
  return false;
}

// Of several readers, only the last two, their warps and the time of the first read are kept.
bool knows_of_reads(const History& history) {
  if (history.read_in != interval) return true;
  if (!knows_of(history.reader, history.read_at)) return false;
  if (history.other_reader == kNobody) return true;
  for (int warp = 0; warp < kMaxWarps; ++warp) {
    const bool has_read = history.reading_warps >> warp & 1;
    if (has_read && !knows_of_another_lane(warp, history.first_read_at)) return false;
  }
  return knows_of(history.other_reader, history.other_read_at);
}

void note_write(int offset, int bytes, bool awaits_copy, int thread, int time) {
  for (int at = offset; at < offset + bytes; ++at) {
    History& history = histories[at];
    if (!knows_of_reads(history)) {
      fault("missing barrier: shared write of byte %d races with another thread's read", at);
    }
    history = {thread, kNobody, interval, -1, time};
    history.awaits_copy = awaits_copy;
  }
}

// A copy lands as late as it may: when its thread waits for it.
Copy start_copy(int offset, int bytes) {
  check_shared("shared write", offset, bytes);
  note_write(offset, bytes, true, thread_index.x, current_time());
  return {offset, bytes, {}};
}

void land(const std::vector<Copy>& copies, int thread, int time) {
  for (const Copy& copy : copies) {
    note_write(copy.offset, copy.size, false, thread, time);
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
  copies_of_counter.clear();
}

void pass_barrier() { ++interval; }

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
    if (history.read_in != interval) {
      history.reading_warps = 0;
      history.first_read_at = current_time();
      history.other_reader = kNobody;
    } else if (history.reader != me) {
      history.other_reader = history.reader;
      history.other_read_at = history.read_at;
    }
    history.reading_warps |= 1u << me / kWarpSize;
    history.reader = me;
    history.read_in = interval;
    history.read_at = current_time();
  }
  std::memcpy(into, &shared[offset], bytes);
}

void write_shared(int offset, const void* from, int bytes) {
  check_shared("shared write", offset, bytes);
  note_write(offset, bytes, false, thread_index.x, current_time());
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
  for (; groups.size() > size_t(pending) + 1; groups.pop_front()) {
    land(groups.front(), thread_index.x, current_time());
  }
}

void copy_in_bulk(int counter, int offset, const void* sixteen_bytes) {
  Copy copy = start_copy(offset, kLargestCopy);
  std::memcpy(copy.bytes, sixteen_bytes, kLargestCopy);
  copies_of_counter[counter].push_back(copy);
}

void hand_copies_to(int counter) {
  auto &mine = copy_groups_of_thread[thread_index.x].back(), &its = copies_of_counter[counter];
  its.insert(its.end(), mine.begin(), mine.end());
  mine.clear();
}

void land_copies_of(int counter, int thread, int time) {
  land(copies_of_counter[counter], thread, time);
  copies_of_counter.erase(counter);
}

}  // namespace sepconv::machine

// Applies one primitive to four input words per thread, and stores four words.
#include "call.cuh"

namespace sepconv {

enum Primitive {
  kConvert,
  kClamp,
  kRectify,
  kCurves,
  kMemory,
  kShortCopies,
  kCopyGroups,
  kLoadMatrices,
  kLoadTransposed,
  kMultiply,
  kShortMultiply
};

template <class Config>
struct Probe {
  struct Tiling {};
  using Operand = typename Config::Operand;
  static constexpr int kMaxThreads = kWarpSize, kMinBlocks = 1;

  static SEPCONV_DEVICE void run(const Call& call, Tiling) {
    const int lane = threadIdx.x, first = 4 * (blockIdx.x * kWarpSize + lane);
    const Global<u32> input = Global<u32>{call.data.input} + first;
    u32 in[4], out[4];
    input.load<4>(in);
    const float x = as_float(in[0]), y = as_float(in[1]);

    if constexpr (Config::kPrimitive == kConvert) {
      out[0] = pack_pair(Half{}, x, y);
      out[1] = pack_pair(BFloat16{}, x, y);
      out[2] = as_bits(half_to_float(in[2]));
      out[3] = as_bits(tf32(x));
    } else if constexpr (Config::kPrimitive == kClamp) {
      out[0] = as_bits(at_least(x, 1.0f));
      out[1] = as_bits(at_most(x, 6.0f));
      out[2] = as_bits(saturate(x));
      out[3] = as_bits(float(saturate(double(x))));
    } else if constexpr (Config::kPrimitive == kRectify) {
      out[0] = pack_rectified_pair(Half{}, x, y);
      out[1] = pair_at_most(Half{}, in[2], 6.0f);
      out[2] = pack_rectified_pair(BFloat16{}, x, y);
      out[3] = pair_at_most(BFloat16{}, in[2], 6.0f);
    } else if constexpr (Config::kPrimitive == kCurves) {
      out[0] = as_bits(logistic(x));
      out[1] = as_bits(error_function(x));
      out[2] = as_bits(float(logistic(double(x))));
      out[3] = as_bits(float(error_function(double(x))));
    } else if constexpr (Config::kPrimitive == kMemory) {
      copy_async(lane * kVectorBytes, input.address);
      wait_for_copies();
      __syncthreads();  // every lane's copy has landed
      Shared<u32>{(lane ^ 1) * kVectorBytes}.load_or_zero<2>(lane % 3 != 0, &out[0]);
      input.load_or_zero<2>(lane % 5 != 0, &out[2]);
    } else if constexpr (Config::kPrimitive == kShortCopies) {
      copy_async<8>(lane * kVectorBytes, (input + 2).address);
      copy_async<4>(lane * kVectorBytes + 8, (input + 1).address);
      wait_for_copies();
      for (int i = 0; i < 3; ++i) out[i] = (Shared<u32>{lane * kVectorBytes} + i).load();
      out[3] = select_bytes(in[0], in[1], 0x7632 ^ lane % 8);
    } else if constexpr (Config::kPrimitive == kCopyGroups) {
      const Shared<u32> older{2 * lane * kVectorBytes}, newer = older + 4;
      older.store<4>(in);  // so that zeros must be written
      newer.store<4>(in);
      __syncthreads();  // the stores come before the copies
      copy_or_zero_async<16>(lane % 3 != 0, older.address,
                             (input + 4 * ((lane ^ 1) - lane)).address);
      close_copy_group();
      copy_or_zero_async<8>(lane % 5 != 0, newer.address, (input + 2).address);
      copy_or_zero_async<4>(lane % 7 != 0, (newer + 2).address, (input + 1).address);
      close_copy_group();
      wait_for_copy_groups<1>();
      out[3] = (older + lane % 4).load();
      wait_for_copy_groups<0>();
      for (int i = 0; i < 3; ++i) out[i] = (newer + i).load();
    } else if constexpr (Config::kPrimitive == kShortMultiply) {
      Shared<u32>{lane * kVectorBytes}.store<4>(in);
      __syncthreads();  // every row is stored
      u32 rows[2];
      load_matrices(rows, (lane ^ 21) * kVectorBytes);
      float sums[4] = {1, 2, 3, float(lane)};
      multiply_tiles(Operand{}, sums, rows, in[3]);
      for (int i = 0; i < 4; ++i) out[i] = as_bits(sums[i]);
    } else if constexpr (Config::kPrimitive == kLoadMatrices) {
      Shared<u32>{lane * kVectorBytes}.store<4>(in);
      __syncthreads();  // every row is stored
      load_matrices(out, (lane ^ 5) * kVectorBytes);
    } else if constexpr (Config::kPrimitive == kLoadTransposed) {
      Shared<u32>{lane * kVectorBytes}.store<4>(in);
      __syncthreads();  // every row is stored
      load_transposed_matrices(out, (lane ^ 5) * kVectorBytes);
    } else {
      float sums[4] = {1, 2, 3, float(lane)};
      multiply_tiles(Operand{}, sums, in, in[3], in[1]);
      for (int i = 0; i < 4; ++i) out[i] = as_bits(sums[i]);
    }
    (Global<u32>{call.data.output} + first).store<4>(out);
  }

  static SEPCONV_DEVICE float tf32(float x) {
    if constexpr (Config::kHasTf32) x = round_to_tf32(x);
    return x;
  }
};

}  // namespace sepconv

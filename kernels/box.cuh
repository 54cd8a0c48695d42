// Moves a box of a 16-bit tensor, in any layout, to and from shared memory, where each channel has
// a slot of its own with dense rows. A thread moves items of kGroup channels and a few columns, so
// that several accesses share the arithmetic that locates them.
#pragma once

#include "call.cuh"

namespace sepconv {

// The low halves of two words, or their high halves, as one word
SEPCONV_DEVICE u32 interleave(u32 first, u32 second, int half) {
  return half == 0 ? select_bytes(first, second, 0x5410) : select_bytes(first, second, 0x7632);
}

// The same for every block of a launch. Offsets and pitches are bytes of shared memory.
struct BoxLayout {
  Grid items;
  int item_cols;
  int start, channel_pitch, skew, image_pitch, row_pitch;
};

// kLanes neighbouring channels make one global access if kChannelsLast. Offset holds any distance
// within the box in global memory, in bytes. kIsRagged if the tensor may end within a group.
template <class Offset, bool kChannelsLast, int kGroup, int kLanes, bool kIsRagged>
class Box {
 public:
  // `extent` is the part that lies inside the tensor. It begins `skipped_cols` into each row.
  SEPCONV_DEVICE Box(const BoxLayout& layout, char* corner, const Strides& strides, Position extent,
                     int skipped_cols)
      : layout_(layout),
        strides_(strides),
        corner_(corner),
        extent_(extent),
        skipped_bytes_(skipped_cols * kSize) {}

  static SEPCONV_DEVICE int slot(const BoxLayout& layout, u32 channel) {
    return layout.start + channel * layout.channel_pitch + channel / kSkewedChannels * layout.skew;
  }

  // The whole block calls this; the data is there after wait_for_copies() and a barrier.
  SEPCONV_DEVICE void start_loading() const {
    if (kChannelsLast || layout_.item_cols == 1) {
      gather();
    } else if (layout_.item_cols == 2) {
      copy_rows<2>();
    } else if (layout_.item_cols == 4) {
      copy_rows<4>();
    } else {
      copy_rows<8>();
    }
  }

  SEPCONV_DEVICE void store() const {
    if constexpr (kChannelsLast) {
      scatter();
    } else if (layout_.item_cols == 1) {
      store_rows<1>();
    } else if (layout_.item_cols == 2) {
      store_rows<2>();
    } else if (layout_.item_cols == 4) {
      store_rows<4>();
    } else {
      store_rows<8>();
    }
  }

 private:
  static constexpr int kSize = 2;
  static constexpr int kItemRows = kChannelsLast ? 4 : 1;
  static constexpr int kSkewedChannels = 8;  // each run of them starts on another bank
  static_assert(kSkewedChannels % kGroup == 0);
  static_assert(kGroup % kLanes == 0 && (kChannelsLast || kLanes == 1));

  struct Item {
    char* global;
    int shared;
    int channels, rows, cols;  // from its corner to the end of the extent
  };

  template <int kCols, class Move>
  SEPCONV_DEVICE void for_each_item(Move move) const {
#pragma unroll 1
    for (u32 index = threadIdx.x; index < u32(layout_.items.count); index += blockDim.x) {
      const Position at = layout_.items.template locate<kChannelsLast>(index);
      const int channel = at.channel * kGroup, row = at.row * kItemRows, col = at.col * kCols;
      const int channels = extent_.channel - channel;
      const int rows = extent_.row - row, cols = extent_.col - col;
      if ((at.image >= extent_.image) | (channels <= 0) | (rows <= 0) | (cols <= 0)) continue;
      move(Item{corner_ + bytes({at.image, channel, row, col}),
                slot(layout_, channel) + skipped_bytes_ + at.image * layout_.image_pitch +
                    row * layout_.row_pitch + col * kSize,
                kIsRagged ? channels : kGroup, rows, cols});
    }
  }

  SEPCONV_DEVICE Offset bytes(Position at) const {
    const Offset channel_stride = kChannelsLast ? 1 : strides_.channel;
    return at.image * Offset(strides_.image * kSize) + at.channel * (channel_stride * kSize) +
           at.row * Offset(strides_.row * kSize) + at.col * Offset(strides_.col * kSize);
  }

  SEPCONV_DEVICE int shared(const Item& item, int channel, int row = 0) const {
    return item.shared + (channel * layout_.channel_pitch + row * layout_.row_pitch);
  }

  template <int kCols>
  SEPCONV_DEVICE void copy_rows() const {
    for_each_item<kCols>([&](Item item) {
#pragma unroll
      for (int channel = 0; channel < kGroup; ++channel) {
        if (channel < item.channels) {
          copy_async<kCols * kSize>(shared(item, channel), item.global);
        }
        item.global += strides_.channel * kSize;
      }
    });
  }

  template <int kCols>
  SEPCONV_DEVICE void store_rows() const {
    for_each_item<kCols>([&](Item item) {
#pragma unroll
      for (int channel = 0; channel < kGroup; ++channel) {
        const bool inside = channel < item.channels;
        write_if(inside, item.global, read_or_zero<kCols * kSize>(inside, shared(item, channel)));
        item.global += strides_.channel * kSize;
      }
    });
  }

  // An item has two columns, which make a word in each channel's slot. All of it is loaded before
  // any is stored, to keep the loads in flight together.
  SEPCONV_DEVICE void gather() const {
    for_each_item<2>([&](Item item) {
      Bits<kLanes * kSize> left[kItemRows][kGroup / kLanes], right[kItemRows][kGroup / kLanes];
#pragma unroll
      for (int i = 0; i < kItemRows * kGroup; i += kLanes) {
        const int row = i / kGroup, channel = i % kGroup;
        const bool inside = (row < item.rows) & (channel < item.channels);
        const char* address = item.global + bytes({0, channel, row, 0});
        left[row][channel / kLanes] = read_or_zero<kLanes * kSize>(inside, address);
        right[row][channel / kLanes] =
            read_or_zero<kLanes * kSize>(inside & (item.cols > 1), address + bytes({0, 0, 0, 1}));
      }
#pragma unroll
      for (int i = 0; i < kItemRows * kGroup; ++i) {
        const int row = i / kGroup, channel = i % kGroup, lane = channel % kLanes;
        const u32 word = interleave(left[row][channel / kLanes].word[lane / 2],
                                    right[row][channel / kLanes].word[lane / 2], lane % 2);
        write_if(row < item.rows, shared(item, channel, row), Bits<4>{{word}});
      }
    });
  }

  SEPCONV_DEVICE void scatter() const {
    static_assert(kGroup == kLanes, "two stores to one sector would each be sent on their own");
    for_each_item<2>([&](Item item) {
#pragma unroll
      for (int row = 0; row < kItemRows; ++row) {
        u32 words[kLanes + 1] = {};
#pragma unroll
        for (int lane = 0; lane < kLanes; ++lane) {
          words[lane] = read_or_zero<4>(row < item.rows, shared(item, lane, row)).word[0];
        }
#pragma unroll
        for (int col = 0; col < 2; ++col) {
          Bits<kLanes * kSize> pixel;
#pragma unroll
          for (int lane = 0; lane < kLanes; lane += 2) {
            pixel.word[lane / 2] = interleave(words[lane], words[lane + 1], col);
          }
          write_if((row < item.rows) & (col < item.cols), item.global + bytes({0, 0, row, col}),
                   pixel);
        }
      }
    });
  }

  const BoxLayout& layout_;
  const Strides& strides_;
  char* corner_;
  Position extent_;
  int skipped_bytes_;
};

}  // namespace sepconv

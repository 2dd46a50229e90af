// Rounds float32 values to 8, 4 or 2 bits, and back. roundel/_kernels/quantize.py describes the
// format, and has the twins of these kernels. Every instruction set gives the same bits.
#pragma once

#include <cstddef>

#include "reduce.h"
#include "spans.h"

namespace roundel {

// Writes `values` plus `before` to `packet`, and what the rounding left out to `after`.
struct Quantize {
  const float* values;
  const float* before;  // May be null, or the same as `after`.
  float* after;
  char* packet;
  size_t blocks;
  float threshold;  // For 2 bits only.
};

// Writes the sum of `count` packets, which follow each other in memory, to `target`.
struct Dequantize {
  const char* packets;
  size_t count;
  float* target;
  size_t blocks;
  bool add;  // Whether the sum starts from what `target` holds.
};

void quantize(int bits, const Quantize& operands);
void dequantize(int bits, const Dequantize& operands);

// Writes one packet to `count` elements of `target`, of a floating `dtype`, from `start` on.
void dequantize_into(int bits, const char* packet, Dtype dtype, const Spans& target, uint64_t start,
                     uint64_t count);

}  // namespace roundel

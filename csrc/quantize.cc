#include "quantize.h"

#include <cstdint>
#include <cstring>

#include "vectors.h"

namespace roundel {
namespace {

// The bits of some float32 values, and of a block's scale when it is a bfloat16.
constexpr int32_t kLeastPeak = (127 - 100) << 23, kInfinity = 0x7f800000;
constexpr uint16_t kInfiniteScale = 0x7f80, kNanScale = 0x7fc0, kUnitScale = 0x3f80;

constexpr int block_length(int bits) { return bits == 8 ? 128 : bits == 4 ? 64 : 256; }
constexpr int block_bytes(int bits) { return block_length(bits) * bits / 8 + 2; }

constexpr size_t kPrefetchFloats = 1024;  // The processor's own stops at each page's end.
constexpr float kRounder = 0x1.8p23f;  // Adding it rounds a small number to a whole one.

namespace portable {
constexpr int kFloats = 4;
#include "quantize_vectors.inc"
}  // namespace portable

#if defined(__x86_64__)
BEGIN_AVX2
namespace avx2 {
constexpr int kFloats = 8;
#include "quantize_vectors.inc"
}  // namespace avx2
END_TARGET

BEGIN_AVX512
namespace avx512 {
constexpr int kFloats = 16;
#include "quantize_vectors.inc"
}  // namespace avx512
END_TARGET
#endif

template <class Operands>
void run_on_current_isa(int bits, const Operands& operands) {
#if defined(__x86_64__)
  if (strcmp(current_isa(), "avx512") == 0) return avx512::run(bits, operands);
  if (strcmp(current_isa(), "avx2") == 0) return avx2::run(bits, operands);
#endif
  portable::run(bits, operands);
}

}  // namespace

void quantize(int bits, const Quantize& operands) { run_on_current_isa(bits, operands); }
void dequantize(int bits, const Dequantize& operands) { run_on_current_isa(bits, operands); }

void dequantize_into(int bits, const char* packet, Dtype dtype, const Spans& target, uint64_t start,
                     uint64_t count) {
  constexpr uint64_t kTile = 4096;  // It stays in the first cache.
  float tile[kTile];
  for (uint64_t done = 0; done < count; done += kTile) {
    const uint64_t length = count - done < kTile ? count - done : kTile;
    const char* from = packet + done / block_length(bits) * block_bytes(bits);
    dequantize(bits, {from, 1, tile, length / block_length(bits), false});
    target.walk(start + done, length, [&](char* out, uint64_t at, uint64_t run) {
      const char* in = reinterpret_cast<const char*>(tile + at);
      reduce({Dtype::F32, dtype, Op::Sum, 1, 1, 1}, {out, &in, nullptr, 1}, run);
    });
  }
}

}  // namespace roundel

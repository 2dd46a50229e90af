#include "quantize.h"

#include <cstdint>
#include <cstring>

#include "reduce.h"
#include "vectors.h"

namespace roundel {
namespace {

// The bits of some float32 values, and of a block's scale when it is a bfloat16.
constexpr int32_t kLeastPeak = (127 - 100) << 23, kInfinity = 0x7f800000;
constexpr uint16_t kInfiniteScale = 0x7f80, kNanScale = 0x7fc0, kUnitScale = 0x3f80;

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

}  // namespace roundel

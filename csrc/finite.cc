#include "finite.h"

namespace roundel {
namespace {

typedef uint64_t Words __attribute__((vector_size(16)));

// The exponent bits of every element in a word.
uint64_t exponents(Dtype dtype) {
  switch (dtype) {
    case Dtype::F16: return 0x7c007c007c007c00;
    case Dtype::BF16: return 0x7f807f807f807f80;
    case Dtype::F32: return 0x7f8000007f800000;
    default: return 0x7ff0000000000000;
  }
}

// Adding one to an exponent carries into the sign bit only if it is all ones.
bool all_finite(const char* data, size_t bytes, uint64_t mask) {
  const uint64_t ones = mask & ~(mask << 1), signs = mask << 1 & ~mask;
  Words seen[4] = {};
  auto look = [&](const char* line) {
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i) {
      Words x;
      memcpy(&x, line + i * sizeof x, sizeof x);
      seen[i] |= (x & mask) + ones;
    }
  };
  size_t at = 0;
  for (; at + sizeof seen <= bytes; at += sizeof seen) {
    __builtin_prefetch(data + at + 4096, 0, 2);  // The processor's own stops at each page's end.
    look(data + at);
  }
  char rest[sizeof seen] = {};
  if (at < bytes) memcpy(rest, data + at, bytes - at);
  look(rest);
  Words any = seen[0] | seen[1] | seen[2] | seen[3];
  return !((any[0] | any[1]) & signs);
}

}  // namespace

size_t first_non_finite(Dtype dtype, const Spans& list) {
  size_t index = 0;
  for (uint64_t first = 0; index < list.length; first = list.spans[index++].end) {
    const Span& span = list.spans[index];
    if (!all_finite(span.data, (span.end - first) * list.width, exponents(dtype))) break;
  }
  return index;
}

}  // namespace roundel

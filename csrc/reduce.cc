#include "reduce.h"

#include <cstring>
#include <limits>
#include <type_traits>

#include "vectors.h"

namespace roundel {
namespace {

// 16-byte vectors are SSE2 on x86-64, NEON on Arm, and plain scalars where there is neither.
namespace portable {
#define VECTOR_BYTES 16
#include "reduce_vectors.inc"
#undef VECTOR_BYTES
}  // namespace portable

#if defined(__x86_64__)
BEGIN_AVX2
namespace avx2 {
#define VECTOR_BYTES 32
#include "reduce_vectors.inc"
#undef VECTOR_BYTES
}  // namespace avx2
END_TARGET

BEGIN_AVX512
namespace avx512 {
#define VECTOR_BYTES 64
#include "reduce_vectors.inc"
#undef VECTOR_BYTES
}  // namespace avx512
END_TARGET
#endif

struct Isa {
  const char* name;
  void (*reduce_vectors)(const Reduction&, const Operands&, size_t);
};

const Isa kIsas[] = {
#if defined(__x86_64__)
    {"avx512", avx512::reduce_vectors},
    {"avx2", avx2::reduce_vectors},
#endif
    {"portable", portable::reduce_vectors},
    {nullptr, nullptr},
};

const Isa* best_isa() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  // Every processor with AVX2 has F16C.
  if (!__builtin_cpu_supports("avx2")) return kIsas + 2;
  bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
              __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  if (!wide) return kIsas + 1;
#endif
  return kIsas;
}

const Isa* const kBest = best_isa();
const Isa* chosen = kBest;

bool is_floating(Dtype dtype) { return dtype >= Dtype::F16 && dtype <= Dtype::F64; }
bool is_scaled(const Reduction& r) { return r.divisor != 1 || r.prescale != 1 || r.postscale != 1; }

template <class T>
T load(const char* buffer, size_t index) {
  T value;
  memcpy(&value, buffer + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(const Operands& o, size_t index, T value) {
  memcpy(o.out + index * sizeof(T), &value, sizeof(T));
  for (int k = 0; k < o.copy_count; ++k) memcpy(o.copies[k] + index * sizeof(T), &value, sizeof(T));
}

// value * factor, truncated and held inside T's range.
template <class T, class Wide>
Wide scaled(Wide value, double factor) {
  if (factor == 1) return value;
  double product = double(value) * factor;
  if (product >= double(std::numeric_limits<T>::max())) return std::numeric_limits<T>::max();
  if (product > double(std::numeric_limits<T>::min())) return T(product);
  return std::numeric_limits<T>::min();
}

// The sum is formed in a wider type, so an average is exact wherever the inputs lie.
template <class T>
void reduce_scaled_integers(const Reduction& r, const Operands& o, size_t count) {
  using Wide = std::conditional_t<sizeof(T) == 8, __int128, int64_t>;
  for (size_t i = 0; i < count; ++i) {
    Wide total = scaled<T, Wide>(load<T>(o.in[0], i), r.prescale);
    for (int k = 1; k < o.inputs; ++k) {
      Wide x = scaled<T, Wide>(load<T>(o.in[k], i), r.prescale);
      if (r.op == Op::Sum) total += x;
      else if (r.op == Op::Product) total = T(uint64_t(total) * uint64_t(x));
      else if ((r.op == Op::Min) == (x < total)) total = x;
    }
    store(o, i, T(scaled<T, Wide>(total / r.divisor, r.postscale)));
  }
}

template <class T>
void multiply_complex(const Reduction& r, const Operands& o, size_t count) {
  for (size_t i = 0; i < 2 * count; i += 2) {
    T re = load<T>(o.in[0], i) * T(r.prescale), im = load<T>(o.in[0], i + 1) * T(r.prescale);
    for (int k = 1; k < o.inputs; ++k) {
      T a = load<T>(o.in[k], i) * T(r.prescale), b = load<T>(o.in[k], i + 1) * T(r.prescale);
      T next = re * a - im * b;
      im = re * b + im * a;
      re = next;
    }
    store(o, i, re * T(r.postscale));
    store(o, i + 1, im * T(r.postscale));
  }
}

}  // namespace

size_t size_of(Dtype dtype) {
  static const uint8_t sizes[] = {1, 1, 1, 2, 2, 4, 4, 8, 8, 2, 2, 4, 8, 8, 16};
  return sizes[int(dtype)];
}

bool is_valid(const Reduction& r) {
  if (uint32_t(r.in) >= uint32_t(Dtype::Count) || uint32_t(r.op) >= uint32_t(Op::Count)) return false;
  if (r.divisor < 1) return false;
  if (r.in != r.out) return is_floating(r.in) && is_floating(r.out);
  if (r.in == Dtype::Bool) return !is_scaled(r);
  return r.in < Dtype::C64 || r.op == Op::Sum || r.op == Op::Product;
}

void reduce(const Reduction& reduction, const Operands& o, size_t count) {
  Reduction r = reduction;
  if (is_floating(r.in)) {
    // Dividing by a power of two is an exact multiplication.
    if (r.postscale == 1 && (r.divisor & (r.divisor - 1)) == 0) {
      r.postscale = 1.0 / r.divisor;
      r.divisor = 1;
    }
    return chosen->reduce_vectors(r, o, count);
  }
  if (r.in == Dtype::Bool) {
    r.in = r.out = Dtype::U8;
    r.op = r.op == Op::Sum || r.op == Op::Max ? Op::Max : Op::Min;
    return chosen->reduce_vectors(r, o, count);
  }
  if (r.in >= Dtype::C64) {
    bool single = r.in == Dtype::C64;
    if (r.op == Op::Product) {
      return single ? multiply_complex<float>(r, o, count) : multiply_complex<double>(r, o, count);
    }
    r.in = r.out = single ? Dtype::F32 : Dtype::F64;
    return reduce(r, o, 2 * count);
  }
  if (!is_scaled(r)) return chosen->reduce_vectors(r, o, count);
  switch (r.in) {
    case Dtype::U8: return reduce_scaled_integers<uint8_t>(r, o, count);
    case Dtype::I8: return reduce_scaled_integers<int8_t>(r, o, count);
    case Dtype::U16: return reduce_scaled_integers<uint16_t>(r, o, count);
    case Dtype::I16: return reduce_scaled_integers<int16_t>(r, o, count);
    case Dtype::U32: return reduce_scaled_integers<uint32_t>(r, o, count);
    case Dtype::I32: return reduce_scaled_integers<int32_t>(r, o, count);
    case Dtype::U64: return reduce_scaled_integers<uint64_t>(r, o, count);
    default: return reduce_scaled_integers<int64_t>(r, o, count);
  }
}

const char* isa_name(int index) { return kBest[index].name; }
const char* current_isa() { return chosen->name; }

bool use_isa(const char* name) {
  for (const Isa* isa = kBest; isa->name; ++isa) {
    if (strcmp(isa->name, name) == 0) {
      chosen = isa;
      return true;
    }
  }
  return false;
}

}  // namespace roundel

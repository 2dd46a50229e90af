// The vector loop. reduce.cc includes this once for each instruction set, in a namespace of its
// own, with VECTOR_BYTES set to the width of a register.

constexpr int kFloats = VECTOR_BYTES / 4;
using Floats = Vector<float, kFloats>;
using Words = Vector<uint32_t, kFloats>;
using Shorts = Vector<uint16_t, kFloats>;

// A codec turns the `Stored` form of one vector into the `Wide` form that arithmetic uses.
template <class T, int N>
struct Plain {
  using Scalar = T;
  using Stored = Vector<T, N>;
  using Wide = Stored;
  static INLINE Wide widen(Stored x) { return x; }
  static INLINE Stored narrow(Wide x) { return x; }
};

struct BFloat16 {
  using Scalar = float;
  using Stored = Shorts;
  using Wide = Floats;
#if VECTOR_BYTES == 64
  static INLINE Words extend(Shorts x) { return (Words)_mm512_cvtepu16_epi32((__m256i)x); }
#elif VECTOR_BYTES == 32
  static INLINE Words extend(Shorts x) { return (Words)_mm256_cvtepu16_epi32((__m128i)x); }
#else
  static INLINE Words extend(Shorts x) { return __builtin_convertvector(x, Words); }
#endif
  static INLINE Wide widen(Stored x) { return (Floats)(extend(x) << 16); }
  static INLINE Stored narrow(Wide x) { return __builtin_convertvector(rounded(x) >> 16, Shorts); }

  // To nearest even, in the upper half of each word.
  static INLINE Words rounded(Wide x) {
    Words bits = (Words)x;
    return x == x ? bits + 0x7fffu + ((bits >> 16) & 1u) : Words{} + 0x7fc00000u;
  }
  // A full register as two vectors, of its even and its odd elements. That needs no shuffle.
  static INLINE Wide every_other(Words x, int odd) { return (Floats)(odd ? x & 0xffff0000u : x << 16); }
  static INLINE Words interleave(Wide even, Wide odd) {
    return rounded(even) >> 16 | (rounded(odd) & 0xffff0000u);
  }
};

struct Float16 {
  using Scalar = float;
  using Stored = Shorts;
  using Wide = Floats;
#if VECTOR_BYTES == 64
  static INLINE Wide widen(Stored x) { return (Floats)_mm512_cvtph_ps((__m256i)x); }
  static INLINE Stored narrow(Wide x) { return (Shorts)_mm512_cvtps_ph((__m512)x, 0); }
#elif VECTOR_BYTES == 32
  static INLINE Wide widen(Stored x) { return (Floats)_mm256_cvtph_ps((__m128i)x); }
  static INLINE Stored narrow(Wide x) { return (Shorts)_mm256_cvtps_ph((__m256)x, 0); }
#else
  static constexpr uint32_t kRebias = (127u - 15u) << 23;

  static INLINE Wide widen(Stored x) {
    Words half = __builtin_convertvector(x, Words);
    Words size = half & 0x7fffu;
    Words normal = (size << 13) + kRebias;
    Words tiny = (Words)(__builtin_convertvector((Vector<int32_t, kFloats>)size, Floats) * 0x1p-24f);
    Words bits = size < 0x400u ? tiny : size >= 0x7c00u ? normal + kRebias : normal;
    return (Floats)(bits | (half & 0x8000u) << 16);
  }
  static INLINE Stored narrow(Wide x) {
    Words size = (Words)x & 0x7fffffffu;
    Words normal = (size - kRebias + 0xfffu + ((size >> 13) & 1u)) >> 13;
    // One half has a unit in the last place of 2^-24, so adding it rounds as a subnormal does.
    Words tiny = (Words)((Floats)size + 0.5f) - 0x3f000000u;
    Words huge = size > 0x7f800000u ? Words{} + 0x7e00u : Words{} + 0x7c00u;
    Words bits = size < 0x38800000u ? tiny : size >= 0x47800000u ? huge : normal;
    return __builtin_convertvector(bits | ((Words)x >> 16 & 0x8000u), Shorts);
  }
#endif
};

template <class In, class Out>
struct Reducer {
  using Scalar = std::conditional_t<(sizeof(typename In::Scalar) > sizeof(typename Out::Scalar)),
                                    typename In::Scalar, typename Out::Scalar>;
  static constexpr size_t kLanes = sizeof(typename In::Wide) / sizeof(typename In::Scalar);
  static constexpr size_t kInBytes = sizeof(typename In::Stored) / kLanes;
  static constexpr size_t kOutBytes = sizeof(typename Out::Stored) / kLanes;
  static constexpr bool kScales = std::is_floating_point_v<Scalar>;
  using Sum = Vector<Scalar, kLanes>;

  template <int Unroll>
  static constexpr bool kPaired = Unroll % 2 == 0 && std::is_same_v<In, BFloat16> && std::is_same_v<In, Out>;

  template <int Unroll>
  static INLINE void load(const char* from, size_t lanes, Sum (&x)[Unroll]) {
    UNROLL for (int u = 0; u < Unroll; ++u) {
      if constexpr (kPaired<Unroll>) {
        Words both;
        memcpy(&both, from + u / 2 * sizeof both, sizeof both);
        x[u] = In::every_other(both, u % 2);
      } else {
        typename In::Stored stored{};
        memcpy(&stored, from + u * sizeof stored, lanes * kInBytes);
        x[u] = __builtin_convertvector(In::widen(stored), Sum);
      }
    }
  }

  template <class Stored, int N>
  static INLINE void store(const Operands& o, size_t at, const Stored (&result)[N], size_t bytes_each) {
    for (int k = -1; k < o.copy_count; ++k) {
      char* to = (k < 0 ? o.out : o.copies[k]) + at * kOutBytes;
      UNROLL for (int u = 0; u < N; ++u) {
        Stored stored = result[u];
        memcpy(to + u * sizeof stored, &stored, bytes_each);
      }
    }
  }

  // Reduce `Unroll` vectors of `lanes` elements each, starting at element `at`. The usual case, a
  // sum with no factor on its inputs, is compiled apart, since the branches cost as much as the work.
  template <int Unroll, bool PlainSum>
  static INLINE void block(const Reduction& r, const Operands& o, size_t at, size_t lanes) {
    Sum total[Unroll];
    if constexpr (PlainSum) load(o.in[0] + at * kInBytes, lanes, total);
    for (int k = PlainSum; k < o.inputs; ++k) {
      Sum x[Unroll];
      load(o.in[k] + at * kInBytes, lanes, x);
      if constexpr (kScales && !PlainSum) {
        if (o.weights || r.prescale != 1) {
          auto weight = Scalar(o.weights ? o.weights[k] * r.prescale : r.prescale);
          UNROLL for (int u = 0; u < Unroll; ++u) x[u] *= weight;
        }
      }
      // Min and Max let a NaN through, as torch.minimum does.
      UNROLL for (int u = 0; u < Unroll; ++u) {
        if (k == 0) total[u] = x[u];
        else if (PlainSum || r.op == Op::Sum) total[u] += x[u];
        else if (r.op == Op::Product) total[u] *= x[u];
        else if (r.op == Op::Min) total[u] = x[u] == x[u] ? (x[u] < total[u] ? x[u] : total[u]) : x[u];
        else total[u] = x[u] == x[u] ? (x[u] > total[u] ? x[u] : total[u]) : x[u];
      }
    }
    if constexpr (kScales) {
      if (r.divisor != 1) UNROLL for (int u = 0; u < Unroll; ++u) total[u] /= Scalar(r.divisor);
      if (r.postscale != 1) UNROLL for (int u = 0; u < Unroll; ++u) total[u] *= Scalar(r.postscale);
    }
    if constexpr (kPaired<Unroll>) {
      Words result[Unroll / 2];
      UNROLL for (int u = 0; u < Unroll; u += 2) result[u / 2] = Out::interleave(total[u], total[u + 1]);
      store(o, at, result, sizeof(Words));
    } else {
      typename Out::Stored result[Unroll];
      UNROLL for (int u = 0; u < Unroll; ++u) {
        result[u] = Out::narrow(__builtin_convertvector(total[u], typename Out::Wide));
      }
      store(o, at, result, lanes * kOutBytes);
    }
  }

  // By value: the stores may alias anything, and would force both to be read again.
  static void run(const Reduction r, const Operands o, size_t count) {
    size_t at = 0;
    if (r.op == Op::Sum && r.prescale == 1 && !o.weights) {
      for (; at + 4 * kLanes <= count; at += 4 * kLanes) block<4, true>(r, o, at, kLanes);
    }
    for (; at + 4 * kLanes <= count; at += 4 * kLanes) block<4, false>(r, o, at, kLanes);
    for (; at < count; at += kLanes) block<1, false>(r, o, at, count - at < kLanes ? count - at : kLanes);
  }
};

template <class T>
void reduce_same(const Reduction& r, const Operands& o, size_t count) {
  using Codec = Plain<T, VECTOR_BYTES / sizeof(T)>;
  Reducer<Codec, Codec>::run(r, o, count);
}

template <class In>
void reduce_from(const Reduction& r, const Operands& o, size_t count) {
  switch (r.out) {
    case Dtype::F16: return Reducer<In, Float16>::run(r, o, count);
    case Dtype::BF16: return Reducer<In, BFloat16>::run(r, o, count);
    case Dtype::F32: return Reducer<In, Plain<float, kFloats>>::run(r, o, count);
    default: return Reducer<In, Plain<double, kFloats>>::run(r, o, count);
  }
}

// Real floating types with any scaling, and integers with none.
void reduce_vectors(const Reduction& r, const Operands& o, size_t count) {
  switch (r.in) {
    case Dtype::U8: return reduce_same<uint8_t>(r, o, count);
    case Dtype::I8: return reduce_same<int8_t>(r, o, count);
    case Dtype::U16: return reduce_same<uint16_t>(r, o, count);
    case Dtype::I16: return reduce_same<int16_t>(r, o, count);
    case Dtype::U32: return reduce_same<uint32_t>(r, o, count);
    case Dtype::I32: return reduce_same<int32_t>(r, o, count);
    case Dtype::U64: return reduce_same<uint64_t>(r, o, count);
    case Dtype::I64: return reduce_same<int64_t>(r, o, count);
    case Dtype::F16: return reduce_from<Float16>(r, o, count);
    case Dtype::BF16: return reduce_from<BFloat16>(r, o, count);
    case Dtype::F32: return reduce_from<Plain<float, kFloats>>(r, o, count);
    default:
      if (r.out == Dtype::F64) return reduce_same<double>(r, o, count);
      return reduce_from<Plain<double, kFloats>>(r, o, count);
  }
}

// The vector loops. quantize.cc includes this once for each instruction set, in a namespace of its
// own, with kFloats set to the number of floats in a register.

template <int N>
INLINE int32_t largest(Vector<int32_t, N> x) {
  if constexpr (N == 2) {
    return x[0] > x[1] ? x[0] : x[1];
  } else {
    Vector<int32_t, N / 2> halves[2];
    memcpy(halves, &x, sizeof x);
    return largest<N / 2>(halves[0] > halves[1] ? halves[0] : halves[1]);
  }
}

template <int Bits>
struct Format {
  static constexpr int kBlock = block_length(Bits);
  static constexpr int kLevels = (1 << (Bits - 1)) - 1;
  static constexpr int kPerWord = 32 / Bits;
  static constexpr int kWords = kBlock / kPerWord;
  static constexpr int kBytes = block_bytes(Bits);
  static constexpr int kLanes = kWords < kFloats ? kWords : kFloats;
  static constexpr int kVectors = kBlock / kLanes;
  static constexpr int kWordVectors = kWords / kLanes;
  using Floats = Vector<float, kLanes>;
  using Ints = Vector<int32_t, kLanes>;
  using Words = Vector<uint32_t, kLanes>;

  static INLINE Floats load(const float* block, int vector) {
    Floats x;
    memcpy(&x, block + vector * kLanes, sizeof x);
    return x;
  }

  static INLINE void store(float* block, int vector, Floats x) {
    memcpy(block + vector * kLanes, &x, sizeof x);
  }

  static INLINE float step_of(uint16_t scale) {
    const uint32_t bits = uint32_t(scale) << 16;
    float peak;
    memcpy(&peak, &bits, sizeof peak);
    return peak * float(1.0 / kLevels);
  }

  // As integers, magnitudes keep their order, and a NaN is larger than any other.
  static INLINE uint16_t scale_of(const Floats (&x)[kVectors]) {
    Ints peaks = Ints{} + kLeastPeak;
    PRAGMA(GCC unroll 8) for (int v = 0; v < kVectors; ++v) {
      Ints size = (Ints)x[v] & 0x7fffffff;
      peaks = size > peaks ? size : peaks;
    }
    const int32_t peak = largest<kLanes>(peaks);
    const uint16_t scale = ((peak < kInfinity ? peak : kInfinity) + 0xffff) >> 16;
    return scale == kInfiniteScale ? kNanScale : Bits == 2 ? kUnitScale : scale;
  }

  static void run(const Quantize& operands) {
    const Quantize o = operands;  // A copy, which no store can change.
    for (size_t block = 0; block < o.blocks; ++block) {
      const size_t at = block * kBlock;
      char* packet = o.packet + block * kBytes;
      for (size_t ahead = at + kPrefetchFloats; ahead < at + kPrefetchFloats + kBlock; ahead += 16) {
        __builtin_prefetch(o.values + ahead);
        __builtin_prefetch(o.after + ahead, 1);
        if (o.before) __builtin_prefetch(o.before + ahead);
      }
      Floats x[kVectors];
      PRAGMA(GCC unroll 8) for (int v = 0; v < kVectors; ++v) {
        x[v] = o.before ? load(o.values + at, v) + load(o.before + at, v) : load(o.values + at, v);
      }
      const uint16_t scale = scale_of(x);
      memcpy(packet + 4 * kWords, &scale, sizeof scale);
      if (scale == kNanScale) {
        memset(packet, 0, 4 * kWords);
        memset(o.after + at, 0, kBlock * sizeof(float));
        continue;
      }
      const float step = Bits == 2 ? o.threshold : step_of(scale), inverse = 1 / step;
      UNROLL for (int w = 0; w < kWordVectors; ++w) {
        Words word = {};
        PRAGMA(GCC unroll 8) for (int k = 0; k < kPerWord; ++k) {
          const int v = k * kWordVectors + w;
          Floats level;
          if constexpr (Bits == 2) {  // A comparison that holds gives -1.
            level = __builtin_convertvector((x[v] <= -step) - (x[v] >= step), Floats);
          } else {
            level = x[v] * inverse + kRounder - kRounder;
          }
          store(o.after + at, v, x[v] - level * step);
          word |= (Words)(__builtin_convertvector(level, Ints) + kLevels) << k * Bits;
        }
        memcpy(packet + w * sizeof word, &word, sizeof word);
      }
    }
  }

  static void run(const Dequantize& operands) {
    const Dequantize o = operands;
    for (size_t block = 0; block < o.blocks; ++block) {
      float* target = o.target + block * kBlock;
      for (size_t term = 0; term < o.count; ++term) {
        const char* packet = o.packets + (term * o.blocks + block) * kBytes;
        uint16_t scale;
        memcpy(&scale, packet + 4 * kWords, sizeof scale);
        const float step = step_of(scale);
        UNROLL for (int w = 0; w < kWordVectors; ++w) {
          Words word;
          memcpy(&word, packet + w * sizeof word, sizeof word);
          PRAGMA(GCC unroll 8) for (int k = 0; k < kPerWord; ++k) {
            const int v = k * kWordVectors + w;
            const Ints level = (Ints)(word >> k * Bits & ((1u << Bits) - 1)) - kLevels;
            const Floats x = __builtin_convertvector(level, Floats) * step;
            store(target, v, o.add || term ? load(target, v) + x : x);
          }
        }
      }
    }
  }
};

template <class Operands>
void run(int bits, const Operands& operands) {
  if (bits == 8) Format<8>::run(operands);
  if (bits == 4) Format<4>::run(operands);
  if (bits == 2) Format<2>::run(operands);
}

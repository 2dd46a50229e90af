// Element-wise reduction of several buffers into one, with scaling and casts in the same pass.
#pragma once

#include <cstddef>
#include <cstdint>

namespace roundel {

// The codes are shared with roundel/_kernels/native.py.
enum class Dtype : int32_t {
  Bool, U8, I8, U16, I16, U32, I32, U64, I64, F16, BF16, F32, F64, C64, C128, Count
};
enum class Op : int32_t { Sum, Min, Max, Product, Count };

// out = op(prescale * in[0], prescale * in[1], ...) / divisor * postscale, reduced left to right.
// Only floating types may differ between `in` and `out`; half types are reduced in float32.
struct Reduction {
  Dtype in;
  Dtype out;
  Op op;
  int32_t divisor;
  double prescale;
  double postscale;
};

struct Operands {
  char* out;              // May be one of the inputs, but may not overlap one otherwise.
  const char* const* in;  // `inputs` buffers; none needs any alignment.
  const double* weights;  // One more factor for each floating input, or null.
  int inputs;
  // More places for the result. One may overlap an input, if no element of it ends after the
  // same element of that input.
  char* const* copies = nullptr;
  int copy_count = 0;
};

size_t size_of(Dtype dtype);
bool is_valid(const Reduction& reduction);
void reduce(const Reduction& reduction, const Operands& operands, size_t count);

// Every instruction set gives the same bits. `isa_name(i)` lists those that this processor
// runs, best first, and is null past the last one.
const char* isa_name(int index);
const char* current_isa();
bool use_isa(const char* name);

}  // namespace roundel

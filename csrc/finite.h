// Looks for infinities and NaNs at the speed of memory.
#pragma once

#include "reduce.h"
#include "spans.h"

namespace roundel {

// The index of the first buffer that holds one, or `list.length`. `dtype` is a real floating type.
size_t first_non_finite(Dtype dtype, const Spans& list);

}  // namespace roundel

// Collectives that stream through a segment's slots. Counts are in elements, inputs are reduced
// in rank order, and every rank passes the same counts.
#pragma once

#include "reduce.h"
#include "segment.h"
#include "spans.h"

namespace roundel {

// `source` and `target` have the same lengths. A signature is compared in the first round, beside
// the first data; after Status::Differ nothing has been written.
Status allreduce(Segment& segment, const Reduction& reduction, const Spans& source, const Spans& target,
                 const Signature* signature);

// Split `source`, from `start` on, into counts[0], counts[1], ...; each rank gets the reduction of
// its shard. `target` may pass from one buffer to the next only where that shard does.
Status reducescatter(Segment& segment, const Reduction& reduction, const Spans& source, uint64_t start,
                     const uint64_t* counts, const Spans& target);

// Write the counts[r] elements of each rank r's `source` to `target`, in turn from `start` on.
// With no `source`, a rank's own part is already in its place in `target`. A signature is compared
// as in `allreduce`.
Status allgather(Segment& segment, const Spans* source, const uint64_t* counts, const Spans& target,
                 uint64_t start, const Signature* signature);

// Rank a sends bytes[a * size + b] bytes to rank b; both buffers are in rank order.
Status alltoall(Segment& segment, const char* source, const uint64_t* bytes, char* target);

}  // namespace roundel

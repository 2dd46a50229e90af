#include "collectives.h"

namespace roundel {
namespace {

// Below this many bytes read from peers, a round saved is worth every rank doing all the sums.
constexpr size_t kOneRoundBytes = 32 * 1024;

// The three chunks that an allreduce has under way should stay in a core's own cache.
constexpr size_t kMostPieceBytes = 64 * 1024;

uint64_t smaller(uint64_t a, uint64_t b) { return a < b ? a : b; }

// How many of `total` elements lie in [start, start + limit).
uint64_t clip(uint64_t total, uint64_t start, uint64_t limit) {
  return start < total ? smaller(total - start, limit) : 0;
}

uint64_t largest(const uint64_t* counts, size_t length) {
  uint64_t most = 0;
  for (size_t i = 0; i < length; ++i) most = counts[i] > most ? counts[i] : most;
  return most;
}

// A slot that carries something for every rank is cut into sections, on cache lines if they fit.
size_t section_bytes(const Segment& segment) {
  size_t bytes = segment.slot_bytes / segment.size;
  return bytes - bytes % (bytes >= 64 ? 64 : 16);
}

// Reduce this rank's `source` elements [start, start + count) with what every peer left at
// `offset` in its slot. `target` is walked from `target_start`. With a `reply` offset, the result
// is also left there in every peer's slot.
void reduce_inboxes(const Segment& segment, const Reduction& reduction, const Spans& source, uint64_t start,
                  uint64_t count, size_t offset, const Spans& target, uint64_t target_start,
                  const size_t* reply = nullptr) {
  const char* in[kMaxRanks];
  char* copies[kMaxRanks];
  source.walk(start, count, [&](char* own, uint64_t done, uint64_t run) {
    int replies = 0;
    for (int peer = 0; peer < segment.size; ++peer) {
      char* slot = segment.inbox(peer);
      in[peer] = peer == segment.rank ? own : slot + offset + done * source.width;
      if (reply && peer != segment.rank) copies[replies++] = slot + *reply + done * target.width;
    }
    // The run is contiguous in `target` too, so this visits once.
    target.walk(target_start + done, run, [&](char* out, uint64_t, uint64_t) {
      reduce(reduction, {out, in, nullptr, segment.size, copies, replies}, run);
    });
  });
}

}  // namespace

// A chunk is cut into one piece for each rank. A rank puts each peer's piece in that peer's section
// of its own slot, and after the round the peer overwrites it with the result. The rank collects
// the result as it refills the section, two rounds on, so n chunks take n + 1 rounds. Answering in
// place matters: a cache line changes cores twice for a piece and its result, not four times.
Status allreduce(Segment& segment, const Reduction& reduction, const Spans& source, const Spans& target,
                 const Signature* signature) {
  const int rank = segment.rank, size = segment.size;
  const uint64_t total = source.total();

  if (total * source.width <= smaller(segment.slot_bytes, kOneRoundBytes / (size > 1 ? size - 1 : 1))) {
    source.read(0, total, segment.outbox());
    Status status = segment.barrier(signature);
    if (status == Status::Ok) reduce_inboxes(segment, reduction, source, 0, total, 0, target, 0);
    return status;
  }

  const size_t section = smaller(section_bytes(segment), kMostPieceBytes);
  const size_t width = source.width > target.width ? source.width : target.width;
  const uint64_t piece = smaller(section / width, ((total + size - 1) / size + 63) / 64 * 64);
  const uint64_t chunk = piece * size;
  // A piece that will widen lies at the far end, where its result cannot overtake it.
  const size_t inset = piece * (width - source.width), own_section = rank * section;
  for (uint64_t start = 0;; start += chunk) {
    for (int peer = 0; peer < size; ++peer) {
      if (peer == rank) continue;
      char* place = segment.outbox() + peer * section;
      uint64_t at = start + peer * piece;
      if (start >= 2 * chunk) target.write(at - 2 * chunk, clip(total, at - 2 * chunk, piece), place);
      source.read(at, clip(total, at, piece), place + inset);
    }
    if (start >= total + chunk) return Status::Ok;
    if (Status status = segment.barrier(start ? nullptr : signature); status != Status::Ok) return status;
    uint64_t at = start + rank * piece;
    reduce_inboxes(segment, reduction, source, at, clip(total, at, piece), own_section + inset, target, at,
                 &own_section);
  }
}

Status reducescatter(Segment& segment, const Reduction& reduction, const Spans& source, uint64_t start,
                     const uint64_t* counts, const Spans& target) {
  const int rank = segment.rank;
  const size_t section = section_bytes(segment);
  const uint64_t piece = section / source.width, most = largest(counts, segment.size);
  for (uint64_t done = 0; done < most; done += piece) {
    uint64_t at = start + done, own = 0;
    for (int peer = 0; peer < segment.size; at += counts[peer++]) {
      if (peer == rank) own = at;
      else source.read(at, clip(counts[peer], done, piece), segment.outbox() + peer * section);
    }
    if (Status status = segment.barrier(); status != Status::Ok) return status;
    reduce_inboxes(segment, reduction, source, own, clip(counts[rank], done, piece), rank * section, target,
                   done);
  }
  return Status::Ok;
}

Status allgather(Segment& segment, const Spans* source, const uint64_t* counts, const Spans& target,
                 uint64_t start, const Signature* signature) {
  const int rank = segment.rank;
  const uint64_t piece = segment.slot_bytes / target.width, most = largest(counts, segment.size);
  uint64_t own = start;
  for (int peer = 0; peer < rank; ++peer) own += counts[peer];
  for (uint64_t done = 0; done < most || signature; done += piece, signature = nullptr) {
    uint64_t count = clip(counts[rank], done, piece);
    if (source) source->read(done, count, segment.outbox());
    else target.read(own + done, count, segment.outbox());
    if (Status status = segment.barrier(signature); status != Status::Ok) return status;
    uint64_t at = start + done;
    for (int peer = 0; peer < segment.size; at += counts[peer++]) {
      if (source || peer != rank) target.write(at, clip(counts[peer], done, piece), segment.inbox(peer));
    }
  }
  return Status::Ok;
}

Status alltoall(Segment& segment, const char* source, const uint64_t* bytes, char* target) {
  const int rank = segment.rank, size = segment.size;
  const size_t section = section_bytes(segment);
  const uint64_t most = largest(bytes, size_t(size) * size);
  for (uint64_t done = 0; done < most; done += section) {
    uint64_t at = done;
    for (int peer = 0; peer < size; at += bytes[rank * size + peer++]) {
      uint64_t count = clip(bytes[rank * size + peer], done, section);
      if (count) memcpy(segment.outbox() + peer * section, source + at, count);
    }
    if (Status status = segment.barrier(); status != Status::Ok) return status;
    at = done;
    for (int peer = 0; peer < size; at += bytes[peer++ * size + rank]) {
      uint64_t count = clip(bytes[peer * size + rank], done, section);
      if (count) memcpy(target + at, segment.inbox(peer) + rank * section, count);
    }
  }
  return Status::Ok;
}

}  // namespace roundel

// One rank's view of the shared memory of a host, and the rounds that synchronise it.
//
// Every rank owns two slots. In a round a rank fills its `outbox`, calls `barrier`, and may then
// read every `inbox` until it calls `barrier` again. The slots swap roles each round, so a slot is
// refilled only after every rank has arrived at the round that follows its reading. A rank may
// write to a part of an inbox that it alone reads; the owner finds that in its next `outbox` but one.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace roundel {

constexpr int kMaxRanks = 1024;

enum class Status { Ok, Differ, Aborted, Interrupted };

// What a rank believes the round is about.
struct Signature {
  uint64_t key;
  uint64_t digest;
};

class Segment {
 public:
  // Asked now and then during a long wait; true ends the wait with Status::Interrupted.
  using Interrupted = bool (*)(void* context);

  static size_t bytes_for(int size, size_t slot_bytes);

  // `memory` starts zeroed. `slot_bytes` is a multiple of 64, and at least 16 for each rank.
  Segment(char* memory, int rank, int size, size_t slot_bytes);

  // Wait for every rank. With a signature, the result is Differ on all unless all gave the same.
  Status barrier(const Signature* signature = nullptr);

  // Whether every other rank is in the next `barrier` already.
  bool awaited() const;

  // End this rank's present and future waits. Safe from any thread.
  void abort();

  char* outbox() const { return slot(rank, round_ + 1); }
  char* inbox(int peer) const { return slot(peer, round_); }

  const int rank;
  const int size;
  const size_t slot_bytes;

  bool crowded = false;  // More ranks than cores: a spin would only delay the rank it waits for.
  std::atomic<bool> eager{true};  // False while the driver shares its core with the training step.
  Interrupted interrupted = nullptr;
  void* context = nullptr;

 private:
  // Written by all. Sleepers wait on `wakeups`; the last rank to arrive wakes them if there are any.
  struct alignas(128) Futex {
    std::atomic<uint32_t> wakeups;
    std::atomic<uint32_t> sleepers;
  };

  // Written by its rank alone. A signature may be read once `round` has reached its round.
  struct alignas(128) Arrival {
    std::atomic<uint64_t> round;
    Signature signatures[2];
  };

  char* slot(int owner, uint64_t round) const {
    return slots_ + (2 * size_t(owner) + round % 2) * slot_bytes;
  }
  bool all_arrived(int& next) const;
  bool spin(int& next) const;
  Status sleep(int& next);
  void wake();

  Futex* const futex_;
  Arrival* const arrivals_;
  char* const slots_;
  uint64_t round_ = 0;
  std::atomic<bool> aborted_{false};
};

}  // namespace roundel

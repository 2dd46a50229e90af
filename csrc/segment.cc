#include "segment.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include <climits>

namespace roundel {
namespace {

// A sleep and its wake-up cost tens of microseconds, so spin for a few times that.
constexpr int64_t kSpinNs = 200'000;
constexpr int kPausesBetweenYields = 128;
constexpr timespec kSleepLimit = {0, 100'000'000};

int64_t now_ns() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1'000'000'000LL + now.tv_nsec;
}

inline void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

size_t header_bytes(int size) { return (128 * size_t(size + 1) + 4095) / 4096 * 4096; }

}  // namespace

size_t Segment::bytes_for(int size, size_t slot_bytes) {
  return header_bytes(size) + 2 * size_t(size) * slot_bytes;
}

Segment::Segment(char* memory, int rank, int size, size_t slot_bytes)
    : rank(rank),
      size(size),
      slot_bytes(slot_bytes),
      futex_(reinterpret_cast<Futex*>(memory)),
      arrivals_(reinterpret_cast<Arrival*>(memory + sizeof(Futex))),
      slots_(memory + header_bytes(size)) {}

// `next` is the first rank not yet seen, so that a wait reads each arrival about once.
bool Segment::all_arrived(int& next) const {
  while (next < size && arrivals_[next].round.load() >= round_) ++next;
  return next == size;
}

bool Segment::awaited() const {
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank && arrivals_[peer].round.load() <= round_) return false;
  }
  return true;
}

bool Segment::spin(int& next) const {
  if (!eager) return false;
  for (int64_t deadline = 0;;) {
    for (int i = 0; i < (crowded ? 0 : kPausesBetweenYields); ++i) {
      relax();
      if (all_arrived(next)) return true;
    }
    // The awaited rank may be queued behind this one on the same core.
    sched_yield();
    if (all_arrived(next)) return true;
    int64_t now = now_ns();
    if (!deadline) deadline = now + kSpinNs;
    if (now > deadline) return false;
  }
}

Status Segment::sleep(int& next) {
  Status status = Status::Ok;
  futex_->sleepers.fetch_add(1);
  while (status == Status::Ok) {
    uint32_t wakeups = futex_->wakeups.load();
    if (all_arrived(next)) break;
    if (aborted_.load()) {
      status = Status::Aborted;
    } else if (syscall(SYS_futex, &futex_->wakeups, FUTEX_WAIT, wakeups, &kSleepLimit, nullptr, 0) != 0 &&
               futex_->wakeups.load() == wakeups && interrupted && interrupted(context)) {
      status = Status::Interrupted;
    }
  }
  futex_->sleepers.fetch_sub(1);
  return status;
}

void Segment::wake() {
  futex_->wakeups.fetch_add(1);
  syscall(SYS_futex, &futex_->wakeups, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void Segment::abort() {
  aborted_.store(true);
  wake();
}

Status Segment::barrier(const Signature* signature) {
  if (aborted_.load(std::memory_order_relaxed)) return Status::Aborted;
  ++round_;
  if (signature) arrivals_[rank].signatures[round_ % 2] = *signature;
  // Sequential consistency: of the ranks that arrive together, one at least sees them all.
  arrivals_[rank].round.store(round_);
  int next = 0;
  if (all_arrived(next)) {
    if (futex_->sleepers.load()) wake();
  } else if (!spin(next)) {
    if (Status status = sleep(next); status != Status::Ok) return status;
  }
  for (int peer = 0; signature && peer < size; ++peer) {
    const Signature& other = arrivals_[peer].signatures[round_ % 2];
    if (other.key != signature->key || other.digest != signature->digest) return Status::Differ;
  }
  return Status::Ok;
}

}  // namespace roundel

// A thread that tells peers this process is alive, and never needs the GIL.
//
// Each beat writes one byte to every socket. Python calls `tick` while it can run. The byte is 0,
// or 3 once there has been no tick for `busy_after` beats.
//
// The thread also accepts connections at `listener`, so that a new peer hears beats at once. It
// writes each descriptor to the pipe `accepted_fd` as an int, or on failure the negated errno.
//
// After `patience` beats without a tick, a native call is holding the GIL, so Python's stacks stand
// still and are safe to read: the thread raises `signal` on itself, whose handler (faulthandler)
// writes them to `stack_fd`. That ASCII text is sent between the bytes 1 and 2, all with their high
// bit set, so the receiver can tell it from Python's messages however the writes interleave. What a
// socket does not take at once goes with the following beats.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>

namespace roundel {

class Heartbeat {
 public:
  struct Options {
    int listener;  // It does not block. Like the pipe, it outlives the thread.
    int accepted_fd;
    int interval_ms;
    int busy_after;
    int patience;
    int signal;
    int stack_fd;
  };

  // Returns 0 or an errno.
  int start(const Options& options);
  void stop();
  void tick() { silent_.store(0); }
  // Beat on `socket` until it is removed. Only a trusted one gets stacks. False if out of memory.
  bool add(int socket, bool trusted);
  void remove(int socket);

 private:
  struct Peer {
    int socket;
    bool trusted;
    size_t sent;  // How much of the dump it has taken.
  };

  void run();
  bool accept_one();
  void dump_stacks();
  void beat(Peer& peer, bool busy);

  Options options_{};
  pthread_t thread_{};
  int stop_fd_ = -1;
  std::atomic<int> silent_{0};
  pthread_mutex_t lock_ = PTHREAD_MUTEX_INITIALIZER;  // Guards all that follows.
  Peer* peers_ = nullptr;
  size_t length_ = 0;
  char* dump_ = nullptr;  // The latest one, as it is sent.
  size_t dump_length_ = 0;
};

}  // namespace roundel

// A thread that tells peers this process is alive, and never needs the GIL.
//
// Each beat writes one zero byte to every socket. Python calls `tick` while it can run. When it
// has not for `patience` beats, a native call is holding the GIL, so Python's stacks stand still
// and are safe to read: the thread raises `signal` on itself, whose handler (faulthandler) writes
// them to `stack_fd`. That ASCII text is sent between the bytes 1 and 2, all with their high bit
// set, so the receiver can tell it from Python's messages however the writes interleave. What a
// socket does not take at once goes with the following beats.
#pragma once

#include <pthread.h>

#include <atomic>
#include <cstddef>

namespace roundel {

class Heartbeat {
 public:
  struct Options {
    const int* sockets;  // The array and the sockets in it outlive the thread.
    size_t length;
    int interval_ms;
    int patience;
    int signal;
    int stack_fd;
  };

  // Returns 0 or an errno.
  int start(const Options& options);
  void stop();
  void tick() { silent_.store(0); }

 private:
  void run();
  void dump_stacks();
  void beat(size_t peer);

  Options options_{};
  pthread_t thread_{};
  int stop_fd_ = -1;
  std::atomic<int> silent_{0};
  char* dump_ = nullptr;  // The latest one, as it is sent.
  size_t dump_length_ = 0;
  size_t* sent_ = nullptr;  // How much of it each socket has taken.
};

}  // namespace roundel

// A thread that tells peers this process is alive, and never needs the GIL.
//
// Each beat writes one zero byte to every socket. Python calls `tick` while it can run. When it
// has not for `patience` beats, a native call is holding the GIL, so Python's stacks stand still
// and are safe to read: the thread raises `signal` on itself, whose handler (faulthandler) writes
// them to `stack_fd`, and sends that text between the bytes 1 and 2.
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
  void send_to_all(const char* data, size_t length) const;
  void send_stacks() const;

  Options options_{};
  pthread_t thread_{};
  int stop_fd_ = -1;
  std::atomic<int> silent_{0};
};

}  // namespace roundel

#include "heartbeat.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

namespace roundel {

int Heartbeat::start(const Options& options) {
  options_ = options;
  stop_fd_ = eventfd(0, EFD_CLOEXEC);
  if (stop_fd_ < 0) return errno;
  auto entry = [](void* self) -> void* {
    static_cast<Heartbeat*>(self)->run();
    return nullptr;
  };
  int error = pthread_create(&thread_, nullptr, entry, this);
  if (error) {
    close(stop_fd_);
    stop_fd_ = -1;
  }
  return error;
}

void Heartbeat::stop() {
  if (stop_fd_ < 0) return;
  eventfd_write(stop_fd_, 1);
  pthread_join(thread_, nullptr);
  close(stop_fd_);
  stop_fd_ = -1;
}

void Heartbeat::run() {
  sigset_t others;
  sigfillset(&others);
  sigdelset(&others, options_.signal);
  pthread_sigmask(SIG_SETMASK, &others, nullptr);
  pollfd stop{stop_fd_, POLLIN, 0};
  while (poll(&stop, 1, options_.interval_ms) <= 0) {
    send_to_all("", 1);
    if (silent_.fetch_add(1) == options_.patience) send_stacks();
  }
}

// A peer that is gone or does not read must not hold up the others, so failures are dropped.
void Heartbeat::send_to_all(const char* data, size_t length) const {
  for (size_t i = 0; i < options_.length; ++i) {
    send(options_.sockets[i], data, length, MSG_DONTWAIT | MSG_NOSIGNAL);
  }
}

void Heartbeat::send_stacks() const {
  int fd = options_.stack_fd;
  if (ftruncate(fd, 0) != 0 || lseek(fd, 0, SEEK_SET) != 0) return;
  raise(options_.signal);
  char text[16384] = {1};
  ssize_t length = pread(fd, text + 1, sizeof text - 2, 0);
  if (length <= 0) return;
  text[length + 1] = 2;
  send_to_all(text, length + 2);
}

}  // namespace roundel

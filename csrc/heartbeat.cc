#include "heartbeat.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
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
  sent_ = static_cast<size_t*>(calloc(options_.length, sizeof *sent_));
  while (poll(&stop, 1, options_.interval_ms) <= 0) {
    if (silent_.fetch_add(1) == options_.patience && sent_) dump_stacks();
    for (size_t peer = 0; peer < options_.length; ++peer) beat(peer);
  }
  free(sent_);
  free(dump_);
}

// A peer that is gone or does not read must not hold up the others, so this never waits.
void Heartbeat::beat(size_t peer) {
  int socket = options_.sockets[peer], flags = MSG_DONTWAIT | MSG_NOSIGNAL;
  send(socket, "", 1, flags);
  if (!dump_ || sent_[peer] == dump_length_) return;
  ssize_t taken = send(socket, dump_ + sent_[peer], dump_length_ - sent_[peer], flags);
  if (taken > 0) sent_[peer] += taken;
}

void Heartbeat::dump_stacks() {
  int fd = options_.stack_fd;
  if (ftruncate(fd, 0) != 0 || lseek(fd, 0, SEEK_SET) != 0) return;
  raise(options_.signal);
  off_t size = lseek(fd, 0, SEEK_CUR);
  free(dump_);
  dump_ = size > 0 ? static_cast<char*>(malloc(size + 2)) : nullptr;
  if (!dump_) return;
  ssize_t length = pread(fd, dump_ + 1, size, 0);
  dump_length_ = (length > 0 ? length : 0) + 2;
  dump_[0] = 1;
  dump_[dump_length_ - 1] = 2;
  for (size_t i = 0; i < dump_length_; ++i) dump_[i] |= 0x80;
  memset(sent_, 0, options_.length * sizeof *sent_);
}

}  // namespace roundel

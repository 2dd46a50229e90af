#include "heartbeat.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <time.h>
#include <unistd.h>

namespace roundel {
namespace {

long long now_ms() {
  timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

}  // namespace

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
  free(peers_);
  free(dump_);
  peers_ = nullptr;
  dump_ = nullptr;
  length_ = dump_length_ = 0;
}

bool Heartbeat::add(int socket, bool trusted) {
  remove(socket);
  pthread_mutex_lock(&lock_);
  auto* longer = static_cast<Peer*>(realloc(peers_, (length_ + 1) * sizeof(Peer)));
  if (longer) {
    peers_ = longer;
    peers_[length_] = {socket, trusted, dump_length_};
    beat(peers_[length_++], silent_.load() >= options_.busy_after);
  }
  pthread_mutex_unlock(&lock_);
  return longer;
}

void Heartbeat::remove(int socket) {
  pthread_mutex_lock(&lock_);
  for (size_t i = 0; i < length_; ++i) {
    if (peers_[i].socket == socket) peers_[i] = peers_[--length_];
  }
  pthread_mutex_unlock(&lock_);
}

void Heartbeat::run() {
  sigset_t others;
  sigfillset(&others);
  sigdelset(&others, options_.signal);
  pthread_sigmask(SIG_SETMASK, &others, nullptr);
  pollfd sources[] = {{stop_fd_, POLLIN, 0}, {options_.listener, POLLIN, 0}};
  for (long long due = now_ms() + options_.interval_ms; !sources[0].revents;) {
    if (long long left = due - now_ms(); left > 0) {
      // After a failure the listener stays ready, so it is left alone until the next beat.
      if (poll(sources, 2, left) > 0 && sources[1].revents && !accept_one()) sources[1].fd = -1;
      continue;
    }
    due = now_ms() + options_.interval_ms;
    sources[1].fd = options_.listener;
    int silent = silent_.fetch_add(1);
    pthread_mutex_lock(&lock_);
    if (silent == options_.patience) dump_stacks();
    for (size_t i = 0; i < length_; ++i) beat(peers_[i], silent >= options_.busy_after);
    pthread_mutex_unlock(&lock_);
  }
}

bool Heartbeat::accept_one() {
  int result = accept4(options_.listener, nullptr, nullptr, SOCK_CLOEXEC);
  if (result >= 0) {
    add(result, false);
  } else if (errno == EMFILE || errno == ENFILE) {
    result = -errno;
  } else {
    return false;
  }
  return write(options_.accepted_fd, &result, sizeof result) > 0 && result >= 0;
}

// A peer that is gone or does not read must not hold up the others, so this never waits.
void Heartbeat::beat(Peer& peer, bool busy) {
  int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
  send(peer.socket, busy ? "\3" : "", 1, flags);
  if (!peer.trusted || peer.sent >= dump_length_) return;
  ssize_t taken = send(peer.socket, dump_ + peer.sent, dump_length_ - peer.sent, flags);
  if (taken > 0) peer.sent += taken;
}

void Heartbeat::dump_stacks() {
  int fd = options_.stack_fd;
  if (ftruncate(fd, 0) != 0 || lseek(fd, 0, SEEK_SET) != 0) return;
  raise(options_.signal);
  off_t size = lseek(fd, 0, SEEK_CUR);
  free(dump_);
  dump_length_ = 0;
  dump_ = size > 0 ? static_cast<char*>(malloc(size + 2)) : nullptr;
  if (!dump_) return;
  ssize_t length = pread(fd, dump_ + 1, size, 0);
  dump_length_ = (length > 0 ? length : 0) + 2;
  dump_[0] = 1;
  dump_[dump_length_ - 1] = 2;
  for (size_t i = 0; i < dump_length_; ++i) dump_[i] |= 0x80;
  for (size_t i = 0; i < length_; ++i) peers_[i].sent = 0;
}

}  // namespace roundel

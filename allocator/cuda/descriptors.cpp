#include "allocator/cuda/descriptors.h"

#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <mutex>
#include <random>
#include <string>
#include <system_error>
#include <thread>
#include <unordered_map>

#include "allocator/device.h"

namespace shardwright::allocator {
namespace {

constexpr timeval kServerPatience{2, 0};
constexpr timeval kClientPatience{30, 0};

uint64_t randomNumber() {
  std::random_device source;
  return uint64_t{source()} << 32U | source();
}

template <typename Call>
ssize_t uninterrupted(const Call& call) {
  ssize_t result = call();
  while (result < 0 && errno == EINTR) result = call();
  return result;
}

Descriptor newSocket() { return Descriptor(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)); }

// `call` is bind or connect.
template <typename Call>
bool reach(const Descriptor& socket, uint64_t process, const Call& call) {
  sockaddr_un address{.sun_family = AF_UNIX};
  ("shardwright-" + std::to_string(process)).copy(address.sun_path + 1, sizeof address.sun_path - 1);
  const auto* generic = reinterpret_cast<const sockaddr*>(&address);
  return socket.get() >= 0 && uninterrupted([&] { return call(socket.get(), generic, sizeof address); }) == 0;
}

void limitWaits(const Descriptor& socket, timeval limit) {
  for (const int which : {SO_RCVTIMEO, SO_SNDTIMEO})
    setsockopt(socket.get(), SOL_SOCKET, which, &limit, sizeof limit);
}

bool isSameUser(const Descriptor& socket) {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

// One byte, with room for one descriptor beside it. It points into itself, so it is never copied.
struct Envelope {
  char byte = 0;
  iovec data{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr message{
      .msg_iov = &data, .msg_iovlen = 1, .msg_control = control.data(), .msg_controllen = control.size()};
};

// Never destroyed, as its thread runs until the process ends.
class Server {
 public:
  static Server& instance() {
    static auto* server = new Server;
    return *server;
  }

  Ticket offer(std::function<Descriptor()> open) {
    const Ticket ticket{process_, randomNumber()};
    const std::lock_guard lock(mutex_);
    offers_[ticket.offer] = std::move(open);
    return ticket;
  }
  void withdraw(Ticket ticket) {
    const std::lock_guard lock(mutex_);
    offers_.erase(ticket.offer);
  }

 private:
  Server() {
    if (!reach(listener_, process_, bind) || listen(listener_.get(), SOMAXCONN) != 0) {
      throw DeviceError(
          "cannot open a Unix socket to share memory: " + std::generic_category().message(errno) +
          "; allow such sockets, or set the option virtual_memory=false");
    }
    std::thread([this] {
      while (true) serveOne();
    }).detach();
  }

  // A request that cannot be served ends with the connection closed, which the client reports.
  void serveOne() {
    const Descriptor client(accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (client.get() < 0) return std::this_thread::sleep_for(std::chrono::milliseconds(10));
    limitWaits(client, kServerPatience);
    uint64_t offer = 0;
    const auto receive = [&] { return recv(client.get(), &offer, sizeof offer, 0); };
    if (!isSameUser(client) || uninterrupted(receive) != sizeof offer) return;
    const Descriptor descriptor = open(offer);
    const int number = descriptor.get();
    if (number < 0) return;
    Envelope envelope;
    cmsghdr* header = CMSG_FIRSTHDR(&envelope.message);
    header->cmsg_len = CMSG_LEN(sizeof number);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &number, sizeof number);
    uninterrupted([&] { return sendmsg(client.get(), &envelope.message, MSG_NOSIGNAL); });
  }

  Descriptor open(uint64_t offer) {
    const std::lock_guard lock(mutex_);
    const auto found = offers_.find(offer);
    try {
      return found == offers_.end() ? Descriptor(-1) : found->second();
    } catch (const std::exception&) {
      return Descriptor(-1);
    }
  }

  const uint64_t process_ = randomNumber();
  const Descriptor listener_ = newSocket();
  std::mutex mutex_;
  std::unordered_map<uint64_t, std::function<Descriptor()>> offers_;
};

}  // namespace

Ticket offerDescriptor(std::function<Descriptor()> open) { return Server::instance().offer(std::move(open)); }

void withdrawDescriptor(Ticket ticket) { Server::instance().withdraw(ticket); }

Descriptor fetchDescriptor(Ticket ticket) {
  const Descriptor server = newSocket();
  limitWaits(server, kClientPatience);
  if (!reach(server, ticket.process, connect)) {
    throw DeviceError(
        "cannot reach the process that shared this memory: " + std::generic_category().message(errno) +
        ". It must still run, on this host and in this network namespace");
  }
  Envelope envelope;
  const bool answered =
      isSameUser(server) &&
      uninterrupted([&] { return send(server.get(), &ticket.offer, sizeof ticket.offer, MSG_NOSIGNAL); }) >
          0 &&
      uninterrupted([&] { return recvmsg(server.get(), &envelope.message, MSG_CMSG_CLOEXEC); }) > 0;
  const cmsghdr* header = answered ? CMSG_FIRSTHDR(&envelope.message) : nullptr;
  if (!header || header->cmsg_type != SCM_RIGHTS) {
    throw DeviceError(
        "the process that shared this memory did not hand it over. It must still hold the tensor, "
        "and run as the same user");
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(header), sizeof number);
  return Descriptor(number);
}

}  // namespace shardwright::allocator

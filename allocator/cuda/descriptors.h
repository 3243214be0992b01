// Passes file descriptors to this user's other processes, over a Unix socket with an abstract name.
// Taking them with pidfd_getfd instead would need the right to trace, which Docker and Ubuntu withhold.
#pragma once

#include <unistd.h>

#include <cstdint>
#include <functional>
#include <utility>

namespace shardwright::allocator {

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  int get() const { return number_; }

 private:
  int number_;
};

// Both numbers are random, so a ticket cannot be guessed, and never names something else later.
struct Ticket {
  uint64_t process;
  uint64_t offer;
  auto operator<=>(const Ticket&) const = default;
};

// All are thread-safe, and throw DeviceError. The first offer starts a thread, which calls `open` for each
// request: an offer holds no descriptor meanwhile, so their number has no limit.
Ticket offerDescriptor(std::function<Descriptor()> open);
void withdrawDescriptor(Ticket ticket);  // `open` is not running once this returns
Descriptor fetchDescriptor(Ticket ticket);

}  // namespace shardwright::allocator

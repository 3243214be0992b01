// Memory that processes of one user on one host share. It has no name in any file system, so it does not
// count against /dev/shm, and it ends with the last process that maps it.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace shardwright::shared {

class Segment {
 public:
  /// What another process needs to open it. All zeros stand for none.
  struct Address {
    int64_t process = 0, descriptor = 0, token = 0;
  };

  /// It is filled with zeros. These two return null where the system does not allow it.
  static std::unique_ptr<Segment> create(size_t bytes);
  static std::unique_ptr<Segment> open(const Address& address, size_t bytes);

  ~Segment();
  Segment(const Segment&) = delete;
  Segment& operator=(const Segment&) = delete;

  std::byte* data() const { return data_; }
  const Address& address() const { return address_; }
  /// No further process can open it.
  void seal();

 private:
  Segment(std::byte* data, size_t bytes) : data_(data), bytes_(bytes) {}
  static std::unique_ptr<Segment> map(int descriptor, size_t bytes);

  std::byte* data_;
  size_t bytes_;
  Address address_;
};

}  // namespace shardwright::shared

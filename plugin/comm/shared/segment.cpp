#include "plugin/comm/shared/segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <filesystem>
#include <random>
#include <string>
#include <utility>

namespace shardwright::shared {
namespace {

std::string nameFor(int64_t token) { return "shardwright-" + std::to_string(token); }

}  // namespace

std::unique_ptr<Segment> Segment::map(int descriptor, size_t bytes) {
  void* const data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  if (data == MAP_FAILED) return nullptr;
  return std::unique_ptr<Segment>(new Segment(static_cast<std::byte*>(data), bytes));
}

std::unique_ptr<Segment> Segment::create(size_t bytes) {
  std::random_device device;
  const int64_t token = std::uniform_int_distribution<int64_t>(1)(device);
  const int descriptor = memfd_create(nameFor(token).c_str(), MFD_CLOEXEC);
  if (descriptor < 0) return nullptr;
  const bool ready = fchmod(descriptor, S_IRUSR | S_IWUSR) == 0 && ftruncate(descriptor, bytes) == 0;
  std::unique_ptr<Segment> segment = ready ? map(descriptor, bytes) : nullptr;
  if (segment) {
    segment->address_ = {getpid(), descriptor, token};
  } else {
    close(descriptor);
  }
  return segment;
}

std::unique_ptr<Segment> Segment::open(const Address& address, size_t bytes) {
  const std::string path =
      "/proc/" + std::to_string(address.process) + "/fd/" + std::to_string(address.descriptor);
  // On another host, or in another container, that path may lead to anything.
  std::error_code ignored;
  if (std::filesystem::read_symlink(path, ignored) != "/memfd:" + nameFor(address.token) + " (deleted)")
    return nullptr;
  const int descriptor = ::open(path.c_str(), O_RDWR | O_CLOEXEC);
  if (descriptor < 0) return nullptr;
  std::unique_ptr<Segment> segment = map(descriptor, bytes);
  close(descriptor);
  return segment;
}

void Segment::seal() {
  if (const Address old = std::exchange(address_, {}); old.token != 0)
    close(static_cast<int>(old.descriptor));
}

Segment::~Segment() {
  seal();
  munmap(data_, bytes_);
}

}  // namespace shardwright::shared

#include "tests/simgpu/device/shared.h"

#include <fcntl.h>
#include <linux/futex.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cstring>
#include <fstream>

#include "tests/simgpu/device/machine.h"

namespace simgpu {
namespace {

class File {
 public:
  explicit File(const std::string& name) : path_(text(sharedFolder(), '/', name)) {
    require((descriptor = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)) >= 0);
  }
  File(const File&) = delete;
  ~File() { close(descriptor); }

  void require(bool holds) const {
    if (!holds) throw Error(cudaErrorOperatingSystem, text("cannot use ", path_, ": ", std::strerror(errno)));
  }

  template <class Transfer, class Byte>
  void transferAll(Transfer transfer, Byte* data, size_t bytes, size_t offset) const {
    for (size_t done = 0; done < bytes;) {
      const ssize_t moved =
          transfer(descriptor, data + done, bytes - done, static_cast<off_t>(offset + done));
      require(moved > 0);
      done += moved;
    }
  }

  int descriptor;

 private:
  std::string path_;
};

}  // namespace

void* mapShared(const std::string& name, size_t bytes) {
  const File file(name);
  file.require(ftruncate(file.descriptor, static_cast<off_t>(bytes)) == 0);
  void* const address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor, 0);
  file.require(address != MAP_FAILED);
  return address;
}

void writeShared(const std::string& name, size_t offset, const void* data, size_t bytes) {
  File(name).transferAll(pwrite, static_cast<const char*>(data), bytes, offset);
}

void readShared(const std::string& name, size_t offset, void* data, size_t bytes) {
  File(name).transferAll(pread, static_cast<char*>(data), bytes, offset);
}

void removeShared(const std::string& name) { unlink(text(sharedFolder(), '/', name).c_str()); }

Process& Process::numbered(int pid) {
  static auto* const known = new std::map<int, Process*>;
  Process*& process = (*known)[pid];
  if (process == nullptr) process = static_cast<Process*>(mapShared(text("process.", pid), sizeof(Process)));
  return *process;
}

bool Process::isAlive(int pid) {
  std::string status;
  std::getline(std::ifstream(text("/proc/", pid, "/stat")), status);
  return !status.empty() && status.find(") Z ") == std::string::npos;
}

void Process::ring() {
  ++bell;
  syscall(SYS_futex, &bell, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}

void Process::sleep(uint32_t lastHeard, std::chrono::milliseconds atMost) {
  const timespec limit{atMost.count() / 1000, atMost.count() % 1000 * 1000000};
  syscall(SYS_futex, &bell, FUTEX_WAIT, lastHeard, &limit, nullptr, 0);
}

}  // namespace simgpu

#include "support/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdio>
#include <cstdlib>
#include <cstring>

#include "support/error.h"
#include "support/text.h"

namespace shardwright::planner {
namespace {

constexpr size_t kLargestFile = 16 * kMiB;

class Descriptor {
 public:
  explicit Descriptor(int number) : number_(number) {}
  Descriptor(const Descriptor&) = delete;
  Descriptor& operator=(const Descriptor&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }
  int get() const { return number_; }

 private:
  int number_;
};

[[noreturn]] void failOn(std::string_view action, const std::string& path, int error) {
  fail("cannot ", action, " ", path, ": ", std::strerror(error), ". Check the path and its permissions.");
}

void appendUtf8(std::string& text, char32_t code) {
  if (code < 0x80) {
    text += static_cast<char>(code);
    return;
  }
  const unsigned trailing = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  text += static_cast<char>((0xFF80U >> trailing) | (code >> (6 * trailing)));
  for (unsigned i = trailing; i-- > 0;) text += static_cast<char>(0x80U | ((code >> (6 * i)) & 0x3FU));
}

std::string fromUtf16(std::string_view bytes, bool bigEndian) {
  const auto unit = [&](size_t at) -> char32_t {
    const auto high = static_cast<unsigned char>(bytes[at + (bigEndian ? 0 : 1)]);
    return high * 256U + static_cast<unsigned char>(bytes[at + (bigEndian ? 1 : 0)]);
  };
  std::string text;
  for (size_t at = 0; at + 1 < bytes.size(); at += 2) {
    char32_t code = unit(at);
    if (code >= 0xD800 && code < 0xDC00 && at + 3 < bytes.size()) {
      at += 2;
      code = 0x10000 + ((code - 0xD800) << 10U) + (unit(at) & 0x3FFU);
    }
    appendUtf8(text, code);
  }
  return text;
}

// Renaming over a link would replace the link and leave its target stale.
std::string followLinks(const std::string& path) {
  std::array<char, PATH_MAX> target{};
  return realpath(path.c_str(), target.data()) == nullptr ? path : std::string(target.data());
}

std::string temporaryFor(const std::string& path) { return cat(path, ".", getpid(), ".tmp"); }

int create(const std::string& temporary, const std::string& path) {
  if (path.empty()) fail("the output path is empty. Name a file.");
  struct stat old{};
  const bool exists = stat(path.c_str(), &old) == 0;
  if (exists && !S_ISREG(old.st_mode)) fail("cannot write ", path, ": it is not a plain file. Name a file.");
  const mode_t mode = exists ? old.st_mode & 0777U : 0666;
  const int number = open(temporary.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
  if (number < 0) failOn("write", path, errno);
  return number;
}

}  // namespace

std::string readText(const std::string& path) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (file.get() < 0) failOn("read", path, errno);
  std::string text;
  std::array<char, 65536> block{};
  while (const ssize_t count = read(file.get(), block.data(), block.size())) {
    if (count < 0) failOn("read", path, errno);
    text.append(block.data(), count);
    if (text.size() > kLargestFile) fail(path, " is over the limit of 16 MiB. Is it the right file?");
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) text = fromUtf16(text, text[0] == '\xFE');
  while (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

void writeAtomically(const std::string& path, std::string_view text) {
  const std::string target = followLinks(path);
  const std::string temporary = temporaryFor(target);
  const Descriptor file(create(temporary, path));
  while (!text.empty()) {
    const ssize_t count = write(file.get(), text.data(), text.size());
    if (count < 0) break;
    text.remove_prefix(count);
  }
  if (!text.empty() || fsync(file.get()) != 0 || std::rename(temporary.c_str(), target.c_str()) != 0) {
    const int error = errno;
    unlink(temporary.c_str());
    failOn("write", path, error);
  }
}

void requireWritable(const std::string& path) {
  const std::string temporary = temporaryFor(followLinks(path));
  const Descriptor file(create(temporary, path));
  unlink(temporary.c_str());
}

std::string besideFile(const std::string& file, const std::string& path) {
  if (path.starts_with('/')) return path;
  std::string relative = path;
  std::ranges::replace(relative, '\\', '/');
  return file.substr(0, file.rfind('/') + 1) + relative;
}

bool sameFile(const std::string& a, const std::string& b) { return followLinks(a) == followLinks(b); }

bool isFolder(const std::string& path) {
  struct stat facts{};
  return stat(path.c_str(), &facts) == 0 && S_ISDIR(facts.st_mode);
}

void makeFolder(const std::string& path) {
  if (mkdir(path.c_str(), 0777) != 0 && !isFolder(path)) failOn("make the folder", path, errno);
}

}  // namespace shardwright::planner

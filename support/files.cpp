#include "support/files.h"

#include <iconv.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <filesystem>

#include "support/text.h"

namespace shardwright::support {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void failOn(std::string_view action, const std::string& path, int error) {
  fail("cannot ", action, " ", path, ": ", std::strerror(error), ". Check the path and its permissions.");
}

std::string fromUtf16(std::string bytes, const std::string& name) {
  std::string text(bytes.size() / 2 * 3, '\0');
  char *in = bytes.data(), *out = text.data();
  size_t unread = bytes.size(), room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  iconv(converter, &in, &unread, &out, &room);
  iconv_close(converter);
  if (unread != 0) fail(name, " starts as UTF-16 but cannot be decoded. Save it as UTF-8.");
  text.resize(text.size() - room);
  return text;
}

// A new file that is to take the place of `path`. It is removed unless it does.
class Replacement {
 public:
  explicit Replacement(const std::string& path) : path_(path) {
    if (path.empty()) fail("the output path is empty. Name a file.");
    std::error_code ignored;
    const fs::file_status old = fs::status(path, ignored);
    if (exists(old) && !is_regular_file(old))
      fail("cannot write ", path, ": it is not a plain file. Name a file.");
    // Renaming over a link would replace the link and leave its target stale.
    target_ = exists(old) ? fs::canonical(path).string() : path;
    temporary_ = cat(target_, ".", getpid(), ".tmp");
    file_.reset(std::fopen(temporary_.c_str(), "wxe"));
    if (!file_) failOn("write", path, errno);
    if (exists(old)) fs::permissions(temporary_, old.permissions() & fs::perms::all, ignored);
  }
  ~Replacement() { std::remove(temporary_.c_str()); }

  void commit(std::string_view text) {
    if (std::fwrite(text.data(), 1, text.size(), file_.get()) != text.size() ||
        std::fflush(file_.get()) != 0 || fsync(fileno(file_.get())) != 0 ||
        std::rename(temporary_.c_str(), target_.c_str()) != 0) {
      failOn("write", path_, errno);
    }
  }

 private:
  std::string path_, target_, temporary_;
  File file_;
};

}  // namespace

std::string readText(std::FILE* file, const std::string& name, size_t mostBytes) {
  std::string text;
  std::array<char, 65536> block{};
  while (std::feof(file) == 0) {
    text.append(block.data(), std::fread(block.data(), 1, block.size(), file));
    if (std::ferror(file) != 0) failOn("read", name, errno);
    if (text.size() > mostBytes)
      fail(name, " is over the limit of ", formatBytes(mostBytes), ". Is it the right file?");
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) text = fromUtf16(std::move(text), name);
  while (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return text;
}

std::string readText(const std::string& path) {
  const File file(std::fopen(path.c_str(), "re"));
  if (!file) failOn("read", path, errno);
  return readText(file.get(), path, 16 * kMiB);
}

void writeAtomically(const std::string& path, std::string_view text) { Replacement(path).commit(text); }

void requireWritable(const std::string& path, const std::string& input) {
  if (std::error_code absent; fs::equivalent(path, input, absent))
    fail("--output would overwrite the input ", path, ". Name another file.");
  const Replacement trial(path);
}

std::string besideFile(const std::string& file, std::string path) {
  if (fs::path(path).is_relative()) std::ranges::replace(path, '\\', '/');
  return fs::path(file).parent_path() / path;
}

std::string fileOrInFolder(const std::string& path, std::string_view name) {
  std::error_code absent;
  return fs::is_directory(path, absent) ? (fs::path(path) / name).string() : path;
}

}  // namespace shardwright::support

// The log of collectives.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardwright::traffic {

struct Event {
  std::string kind, axis;
  /// What this rank receives from the others.
  int64_t bytes = 0;
  std::string op, module;
};

/// Logs nest. Returns the position to pass to `since`.
int64_t start();
std::vector<Event> since(int64_t position);
void stop();

void record(std::string_view kind, const std::string& axis, int64_t bytes);

/// For a scope, this thread's collectives are listed here and in no log.
class Diversion {
 public:
  Diversion();
  ~Diversion();
  Diversion(const Diversion&) = delete;
  Diversion& operator=(const Diversion&) = delete;

  std::vector<Event> events;

 private:
  Diversion* outer_;
};

/// What sw.explain lists beside the collectives: a "fallback" or a "rewrite".
struct Remark {
  std::string kind, text, module;
};

/// Kept only while a log is open.
void remark(const std::string& kind, const std::string& text);
int64_t countRemarks();
std::vector<Remark> remarksSince(int64_t position);

bool isLogging();
/// The operator that the outermost Cause names, or "".
const char* currentCause();

/// Names the module that runs from now on. Backward nodes belong to the module that created them.
void enterModule(const std::string& name);

/// Names the operator behind the collectives in this scope, unless an enclosing scope has.
class Cause {
 public:
  explicit Cause(const char* op);
  ~Cause();
  Cause(const Cause&) = delete;
  Cause& operator=(const Cause&) = delete;

 private:
  bool outermost_;
};

}  // namespace shardwright::traffic

// Marking a stretch of one thread's work, so that code further down can ask whether it runs inside.
#pragma once

namespace shardwright {

/// Each `Tag` is a kind of its own. Scopes of one kind may nest.
template <class Tag>
class ThreadScope {
 public:
  ThreadScope() { ++depth; }
  ~ThreadScope() { --depth; }
  ThreadScope(const ThreadScope&) = delete;
  ThreadScope& operator=(const ThreadScope&) = delete;

  static bool isOpen() { return depth > 0; }

 private:
  static inline thread_local int depth = 0;
};

}  // namespace shardwright

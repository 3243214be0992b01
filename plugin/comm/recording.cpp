#include "plugin/comm/recording.h"

namespace shardwright {
namespace {

thread_local std::string* recordingsRefusal = nullptr;

}  // namespace

void cannotRecord(const std::string& what) {
  if (recordingsRefusal != nullptr && recordingsRefusal->empty() && isRecording()) *recordingsRefusal = what;
}

HostWork& hostWork() {
  thread_local HostWork work;
  return work;
}

bool needHost(const std::string& what) {
  ++hostWork().others;
  cannotRecord(what);
  return isRecording();
}

void setRecording(std::string* refusal) {
  recordingsRefusal = refusal;
  c10::impl::tls_set_dispatch_key_included(kRecordKey, refusal != nullptr);
}

}  // namespace shardwright

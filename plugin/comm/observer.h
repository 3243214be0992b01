#pragma once

#include "plugin/comm/in_flight.h"
#include "plugin/comm/recording.h"

namespace shardwright {

struct Observer {
  static Observer* active() {
    static Observer one;
    return isRecording() ? &one : nullptr;
  }
  static void cannotRecord(const std::string& what) { shardwright::cannotRecord(what); }
};

}  // namespace shardwright

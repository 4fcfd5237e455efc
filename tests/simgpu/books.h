// Each device's counters, and the settings of the simulated machine.
#pragma once
#include <c10/core/Device.h>

#include <array>
#include <cstdlib>

namespace sim {

constexpr auto kSim = c10::DeviceType::PrivateUse1;
constexpr int kMostDevices = 16;

struct Books {
  int64_t allocated = 0, peak = 0;
  int64_t bytes_in = 0, bytes_out = 0, syncs = 0, host_waits = 0;
  int64_t collectives = 0, collective_bytes = 0;
  int64_t seed = 0, offset = 0;
};

inline Books& books(c10::DeviceIndex index) {
  static std::array<Books, kMostDevices> all;
  return all.at(index);
}

inline int64_t setting(const char* name, int64_t otherwise) {
  const char* value = std::getenv(name);
  return value ? std::atoll(value) : otherwise;
}
inline int device_count() {
  static const int count = setting("SIMGPU_DEVICES", 2);
  return count;
}
inline int64_t capacity() {
  static const int64_t bytes = setting("SIMGPU_MEMORY_MB", 16384) << 20;
  return bytes;
}

}  // namespace sim

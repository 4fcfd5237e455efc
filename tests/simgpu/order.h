// Streams, and the race detector. Work runs at once, but what a real device would be free to reorder is remembered.
#pragma once
#include <c10/core/Stream.h>

#include <optional>
#include <string>
#include <vector>

namespace sim {

// A vector clock: for each stream, how many of its operators are sure to have finished.
using Clock = std::vector<uint64_t>;

c10::Device resolve(std::optional<c10::Device> device);
c10::Stream current_stream(c10::Device device);
c10::Stream new_collective_stream(c10::Device device);

Clock queued_on(c10::Stream stream);
void stream_waits(c10::Stream stream, const Clock& work);
void host_waits(c10::Stream stream);

// The bytes that an operator reads or writes. Those of ordinary host memory are ignored.
struct Use {
  const char *begin, *end;
  bool writes;
};
// Each throws if a use is not ordered after an earlier one that it conflicts with. `name` must outlive the process.
void launch(const char* name, c10::Stream stream, const std::vector<Use>& uses);
void use_on_host(const char* name, const std::vector<Use>& uses);
// Every race that was thrown since the last call, also those that the program caught.
std::vector<std::string> take_races();

// Device memory belongs to the stream that allocated it. Pinned memory has no owner.
void note_allocated(const void* data, size_t bytes, std::optional<c10::Stream> owner);
void note_freed(const void* data);
void record_stream(const void* data, c10::Stream stream);
bool is_pinned(const void* data);
bool any_pinned();

}  // namespace sim

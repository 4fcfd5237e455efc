#include "order.h"

#include <c10/core/Allocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <mutex>
#include <set>

#include "books.h"

namespace sim {
namespace {

// As on CUDA, stream 0 is the default one and new streams come from a pool in turn. Collectives have their own pool.
constexpr int kPool = 32;
thread_local c10::DeviceIndex current_device = 0;
thread_local std::array<c10::StreamId, kMostDevices> current_streams{};

struct Queue;

struct Access {
  Use use;
  const char* name;
  const Queue* queue;
  uint64_t time;
  bool before_free = false;  // it was to an earlier tensor, whose memory the allocator may have handed out again
};

struct Queue {
  c10::Stream stream;
  size_t place;  // in every clock
  Clock clock;
  std::map<const Queue*, Access> freed;  // each stream's last access to memory that this one may reuse
};

struct Allocation {
  const char* end;
  Queue* owner;
  std::set<const Queue*> recorded;
  std::vector<Access> accesses;
};

struct State {
  std::mutex mutex;
  std::map<std::pair<c10::DeviceIndex, c10::StreamId>, Queue> queues;
  std::map<const char*, Allocation> allocations;
  Clock host;  // one for all threads: whatever the host does or launches comes after this
  uint64_t launched = 0;
  std::atomic<int> pinned = 0;
  std::vector<std::string> races;
};
State& state = *new State;  // never destroyed, since tensors are freed after static destructors have run

Queue& queue_of(c10::Stream stream) {
  std::pair key(stream.device_index(), stream.id());
  return state.queues.try_emplace(key, Queue{stream, state.queues.size()}).first->second;
}

void join(Clock& clock, const Clock& other) {
  clock.resize(std::max(clock.size(), other.size()));
  for (size_t i = 0; i < other.size(); ++i) clock[i] = std::max(clock[i], other[i]);
}

bool has_finished(const Access& access, const Clock& clock) {
  return access.queue->place < clock.size() && access.time <= clock[access.queue->place];
}

Allocation* allocation_at(const void* data) {
  auto after = state.allocations.upper_bound(static_cast<const char*>(data));
  if (after == state.allocations.begin()) return nullptr;
  auto& found = std::prev(after)->second;
  return data < found.end ? &found : nullptr;
}

std::string describe(const Queue* queue) {
  if (!queue) return "the host";
  auto id = queue->stream.id();
  auto name = id == 0 ? "the default stream" : c10::str(id > kPool ? "the collectives' stream " : "stream ", id);
  return c10::str(name, " of ", queue->stream.device());
}

void check(const char* name, const Queue* queue, const Use& use, const Allocation& allocation) {
  for (const auto& earlier : allocation.accesses) {
    bool conflicts = (use.writes || earlier.use.writes) && use.begin < earlier.use.end && earlier.use.begin < use.end;
    if (!conflicts || has_finished(earlier, queue ? queue->clock : state.host)) continue;
    auto later = c10::str("race: ", name, " on ", describe(queue), use.writes ? " writes " : " reads ",
                          allocation.owner ? "memory" : "pinned memory");
    auto other = c10::str(earlier.name, " on ", describe(earlier.queue));
    if (earlier.before_free) {
      state.races.push_back(c10::str(later, " that may be a freed tensor's, which ", other, " may still be using. ",
                                     "Wait for that stream first, or call record_stream() before freeing."));
    } else {
      state.races.push_back(c10::str(later, " that ", other, " may still be ", earlier.use.writes ? "writing" : "reading",
                                     ". No wait, event or synchronization orders them."));
    }
    TORCH_CHECK(false, state.races.back());
  }
}

// Keeps only the accesses that can still conflict with something that this one would not.
void remember(const Access& access, Allocation& allocation) {
  std::erase_if(allocation.accesses, [&](const Access& earlier) {
    bool covered = access.use.begin <= earlier.use.begin && earlier.use.end <= access.use.end;
    bool replaced = covered && (access.use.writes || !earlier.use.writes) && has_finished(earlier, access.queue->clock);
    return replaced || has_finished(earlier, state.host);
  });
  allocation.accesses.push_back(access);
}

void host_waits_for(c10::DeviceIndex device, const Clock& work) {
  std::lock_guard lock(state.mutex);
  books(device).host_waits += 1;
  join(state.host, work);
}

// The slowest device possible: work is done only when the host has waited, or polls twice with no launch between.
bool poll(const Clock& work) {
  static std::map<Clock, uint64_t> asked;
  std::lock_guard lock(state.mutex);
  std::erase_if(asked, [](const auto& entry) { return entry.second != state.launched; });
  Clock known = state.host;
  join(known, work);
  state.host.resize(known.size());
  if (known != state.host && asked.try_emplace(work, state.launched).second) return false;
  state.host = known;
  return true;
}

struct Event {
  c10::DeviceIndex device;
  Clock work;
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};
Event& event_at(void* event) { return *static_cast<Event*>(event); }

c10::Stream stream_on(c10::Device device, c10::StreamId id) { return c10::Stream(c10::Stream::UNSAFE, resolve(device), id); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return kSim; }
  c10::Device getDevice() const override { return {kSim, current_device}; }
  void setDevice(c10::Device device) const override {
    TORCH_CHECK(device.index() < device_count(), "invalid device ordinal: ", device, " of ", device_count());
    uncheckedSetDevice(device);
  }
  void uncheckedSetDevice(c10::Device device) const noexcept override { current_device = resolve(device).index(); }
  c10::Device exchangeDevice(c10::Device device) const override {
    auto previous = getDevice();
    setDevice(device);
    return previous;
  }
  c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_on(device, 0); }
  c10::Stream getNewStream(c10::Device device, int) const override {
    static std::atomic<int> taken = 0;
    return stream_on(device, 1 + taken++ % kPool);
  }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool) const override { return getNewStream(device, 0); }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_on(stream.device(), std::exchange(current_streams.at(stream.device_index()), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override { return poll(queued_on(stream)); }
  void synchronizeStream(const c10::Stream& stream) const override { host_waits(stream); }
  void synchronizeDevice(const c10::DeviceIndex index) const override {
    auto device = resolve(c10::Device(kSim, index)).index();
    Clock work;
    {
      std::lock_guard lock(state.mutex);
      for (const auto& [key, queue] : state.queues) {
        if (key.first == device) join(work, queue.clock);
      }
    }
    host_waits_for(device, work);
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const c10::Stream& stream) const override {
    record_stream(data.get(), stream);
  }

  void record(void** event, const c10::Stream& stream, const c10::DeviceIndex, const c10::EventFlag) const override {
    destroyEvent(*event, 0);
    *event = new Event{stream.device_index(), queued_on(stream)};
  }
  void destroyEvent(void* event, const c10::DeviceIndex) const noexcept override { delete static_cast<Event*>(event); }
  void block(void* event, const c10::Stream& stream) const override {
    if (event) stream_waits(stream, event_at(event).work);
  }
  bool queryEvent(void* event) const override { return !event || poll(event_at(event).work); }
  void synchronizeEvent(void* event) const override {
    if (event) host_waits_for(event_at(event).device, event_at(event).work);
  }
  double elapsedTime(void* start, void* end, const c10::DeviceIndex) const override {
    return std::chrono::duration<double, std::milli>(event_at(end).time - event_at(start).time).count();
  }
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

}  // namespace

c10::Device resolve(std::optional<c10::Device> device) {
  return device && device->has_index() ? *device : c10::Device(kSim, current_device);
}

c10::Stream current_stream(c10::Device device) { return stream_on(device, current_streams.at(resolve(device).index())); }

c10::Stream new_collective_stream(c10::Device device) {
  static std::atomic<int> taken = 0;
  return stream_on(device, kPool + 1 + taken++ % kPool);
}

Clock queued_on(c10::Stream stream) {
  std::lock_guard lock(state.mutex);
  return queue_of(stream).clock;
}

void stream_waits(c10::Stream stream, const Clock& work) {
  std::lock_guard lock(state.mutex);
  join(queue_of(stream).clock, work);
}

void host_waits(c10::Stream stream) { host_waits_for(stream.device_index(), queued_on(stream)); }

void launch(const char* name, c10::Stream stream, const std::vector<Use>& uses) {
  std::lock_guard lock(state.mutex);
  auto& queue = queue_of(stream);
  join(queue.clock, state.host);
  std::vector<std::pair<Use, Allocation*>> tracked;
  for (const auto& use : uses) {
    if (auto* allocation = use.begin < use.end ? allocation_at(use.begin) : nullptr) {
      check(name, &queue, use, *allocation);
      tracked.emplace_back(use, allocation);
    }
  }
  state.launched += 1;
  queue.clock.resize(state.queues.size());
  auto time = ++queue.clock[queue.place];
  for (auto& [use, allocation] : tracked) remember({use, name, &queue, time}, *allocation);
}

// Nothing is remembered: the host has finished before it launches anything else.
void use_on_host(const char* name, const std::vector<Use>& uses) {
  std::lock_guard lock(state.mutex);
  for (const auto& use : uses) {
    auto* allocation = allocation_at(use.begin);
    if (allocation && !allocation->owner) check(name, nullptr, use, *allocation);
  }
}

std::vector<std::string> take_races() {
  std::lock_guard lock(state.mutex);
  return std::exchange(state.races, {});
}

// CUDA's allocator gives what a stream freed to that stream's next tensors at once. Any of them may get any of it.
void note_allocated(const void* data, size_t bytes, std::optional<c10::Stream> owner) {
  if (!bytes) return;
  std::lock_guard lock(state.mutex);
  auto* begin = static_cast<const char*>(data);
  auto& allocation = state.allocations[begin] = {begin + bytes, owner ? &queue_of(*owner) : nullptr};
  if (!owner) {
    state.pinned += 1;
    return;
  }
  std::erase_if(allocation.owner->freed, [](const auto& entry) { return has_finished(entry.second, state.host); });
  for (const auto& [queue, access] : allocation.owner->freed) {
    allocation.accesses.push_back({{begin, allocation.end, false}, access.name, queue, access.time, true});
  }
}

// It holds back pinned memory, and memory that `record_stream` was called on, until the work on it is done.
void note_freed(const void* data) {
  std::lock_guard lock(state.mutex);
  auto node = state.allocations.extract(static_cast<const char*>(data));
  if (!node) return;
  auto& allocation = node.mapped();
  if (!allocation.owner) {
    state.pinned -= 1;
    return;
  }
  for (const auto& access : allocation.accesses) {
    if (access.queue != allocation.owner && allocation.recorded.count(access.queue)) continue;
    auto& last = allocation.owner->freed.try_emplace(access.queue, access).first->second;
    if (last.time < access.time) last = access;
  }
}

void record_stream(const void* data, c10::Stream stream) {
  std::lock_guard lock(state.mutex);
  if (auto* allocation = allocation_at(data)) allocation->recorded.insert(&queue_of(stream));
}

bool is_pinned(const void* data) {
  std::lock_guard lock(state.mutex);
  auto* allocation = allocation_at(data);
  return allocation && !allocation->owner;
}

bool any_pinned() { return state.pinned > 0; }

}  // namespace sim

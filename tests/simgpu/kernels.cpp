// Operators on the simulated devices: the CPU's kernels on the same bytes, with CUDA's rules on devices and waiting.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <torch/library.h>

#include <set>

#include "sim.h"

namespace sim {

at::Tensor host_view(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.is_cpu()) return tensor;
  auto options = tensor.options().device(at::kCPU);
  if (tensor.is_sparse()) {
    return at::_sparse_coo_tensor_unsafe(host_view(tensor._indices()), host_view(tensor._values()), tensor.sizes(),
                                         options, tensor.is_coalesced());
  }
  auto use = use_of(tensor, false);
  c10::Storage storage(c10::Storage::use_byte_size_t(), use.end - use.begin,
                       at::DataPtr(const_cast<char*>(use.begin), at::kCPU), c10::GetCPUAllocator(), true);
  auto view = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(c10::DispatchKey::CPU),
                                                       tensor.dtype());
  view.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

Use use_of(const at::Tensor& tensor, bool writes) {
  if (tensor.is_sparse()) return use_of(tensor._values(), writes);
  if (!tensor.has_storage() || tensor.numel() == 0 || tensor._is_zerotensor()) return {nullptr, nullptr, writes};
  TORCH_CHECK(tensor.is_cpu() || tensor.storage().nbytes() > 0, "illegal memory access: the tensor's storage was freed");
  auto* begin = static_cast<const char*>(tensor.storage().data()) + tensor.storage_offset() * tensor.itemsize();
  return {begin, begin + at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize()), writes};
}

namespace {

using Stack = torch::jit::Stack;

// The CPU operator that carries out a device's copy is not the host's use of that memory.
thread_local bool watching = true;
struct Unwatched {
  bool outer = std::exchange(watching, false);
  ~Unwatched() { watching = outer; }
};

// Replaces each defined tensor in an argument or a result.
template <class Replace>
void map_tensors(c10::IValue& value, Replace replace) {
  if (value.isTensor() && value.toTensor().defined()) {
    value = replace(value.toTensor());
  } else if (value.isTensorList() || value.isOptionalTensorList()) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); ++i) {
      c10::IValue item = list.get(i);
      if (item.isTensor() && item.toTensor().defined()) list.set(i, replace(item.toTensor()));
    }
    value = std::move(list);
  }
}

// Batch norm's schema does not say that it updates its running statistics.
bool is_written(const c10::FunctionSchema& schema, size_t index, const c10::IValue* arguments) {
  const auto& argument = schema.arguments()[index];
  if (schema.name() == "aten::native_batch_norm" && argument.name().starts_with("running_")) {
    return arguments[*schema.argumentIndexWithName("training")].toBool();
  }
  return argument.alias_info() && argument.alias_info()->isWrite();
}

// Draws from the device's own (seed, offset) stream and leaves the CPU generator as it was.
struct DeviceRandomness {
  at::Generator cpu = at::detail::getDefaultCPUGenerator();
  at::Tensor saved = cpu.get_state();
  explicit DeviceRandomness(Books& book) {
    cpu.set_current_seed(uint64_t(book.seed) * 0x9E3779B97F4A7C15ull + book.offset);
    book.offset += 4;
  }
  ~DeviceRandomness() { cpu.set_state(saved); }
};

void check_same_device(c10::Device one, c10::Device other, const std::string& name) {
  TORCH_CHECK(one == other, "Expected all tensors to be on the same device, but found at least two devices, ", one,
              " and ", other, "! (in ", name, ")");
}

// Puts a kernel's result into new memory of the device.
at::Tensor deliver(const char* name, const at::Tensor& result, c10::Device device) {
  auto options = result.options().device(device);
  if (result.is_sparse()) {
    return at::_sparse_coo_tensor_unsafe(deliver(name, result._indices(), device), deliver(name, result._values(), device),
                                         result.sizes(), options, result.is_coalesced());
  }
  auto tensor = at::empty_like(result, options);
  launch(name, current_stream(device), {use_of(tensor, true)});
  host_view(tensor).copy_(result);
  return tensor;
}

// A kernel may have resized the view that it wrote to, or given a sparse one other indices and values.
void write_back(const char* name, const at::Tensor& view, const at::Tensor& tensor) {
  if (tensor.is_sparse()) {
    const_cast<at::Tensor&>(tensor).copy_(deliver(name, view, tensor.device()));
  } else if (view.sizes() != tensor.sizes() || use_of(view, true).begin != use_of(tensor, true).begin) {
    auto result = view.clone();
    launch(name, current_stream(tensor.device()), {use_of(tensor.resize_(result.sizes()), true)});
    host_view(tensor).copy_(result);
  }
}

void run_on_host(const c10::OperatorHandle& op, Stack* stack) {
  const auto& schema = op.schema();
  const char* name = schema.name().c_str();
  size_t first = stack->size() - schema.arguments().size();
  std::optional<c10::Device> found, asked;
  std::vector<Use> uses;
  std::vector<std::pair<at::Tensor, at::Tensor>> written;  // each view, and its tensor
  auto keys = c10::DispatchKeySet(c10::DispatchKey::CPU);

  for (size_t i = 0; i < schema.arguments().size(); ++i) {
    auto& value = (*stack)[first + i];
    bool writes = is_written(schema, i, &(*stack)[first]), indices = value.isOptionalTensorList();
    if (value.isDevice()) {
      asked = resolve(value.toDevice());
      value = c10::Device(at::kCPU);
    }
    map_tensors(value, [&](const at::Tensor& tensor) {
      // CUDA's rule: one device per operator, except for CPU scalars and CPU indices.
      if (tensor.is_cpu() && (tensor.dim() == 0 || indices)) return tensor;
      if (!found) found = tensor.device();
      check_same_device(*found, tensor.device(), schema.name());
      if (tensor.is_sparse()) keys = keys | c10::DispatchKeySet(c10::DispatchKey::SparseCPU);
      uses.push_back(use_of(tensor, writes));
      auto view = host_view(tensor);
      if (writes) written.emplace_back(view, tensor);
      return view;
    });
  }
  auto device = resolve(asked ? asked : found);
  launch(name, current_stream(device), uses);
  {
    std::optional<DeviceRandomness> randomness;
    if (op.hasTag(at::Tag::nondeterministic_seeded)) randomness.emplace(books(device.index()));
    op.redispatchBoxed(keys, stack);
  }
  for (const auto& [view, tensor] : written) write_back(name, view, tensor);
  for (size_t i = first; i < stack->size(); ++i) {
    map_tensors((*stack)[i], [&](const at::Tensor& result) {
      for (const auto& [view, tensor] : written) {
        if (view.is_same(result)) return tensor;
      }
      return deliver(name, result, device);
    });
  }
  // The host needs such a result's value or size. Indexing has the tag for the sake of masks alone.
  bool sized_by_data = op.hasTag(at::Tag::dynamic_output_shape) && schema.name() != "aten::index";
  if (sized_by_data || op.hasTag(at::Tag::data_dependent_output)) host_waits(current_stream(device));
}

// These only arrange a sparse tensor's dense parts, which the CPU's kernels do on any device.
void run_sparse(const c10::OperatorHandle& op, Stack* stack) {
  static const std::set<std::string> structural{
      "aten::_sparse_coo_tensor_with_dims", "aten::_sparse_coo_tensor_with_dims_and_tensors", "aten::empty",
      "aten::empty_like", "aten::clone", "aten::copy_", "aten::copy_sparse_to_sparse_", "aten::resize_as_sparse_",
      "aten::sparse_resize_", "aten::sparse_resize_and_clear_", "aten::zero_", "aten::_indices", "aten::indices",
      "aten::_values", "aten::values", "aten::_nnz", "aten::sparse_dim", "aten::dense_dim", "aten::_dimI", "aten::_dimV",
      "aten::is_coalesced", "aten::_coalesced_"};
  if (!structural.count(op.schema().name())) return run_on_host(op, stack);
  op.redispatchBoxed(c10::DispatchKeySet(c10::DispatchKey::SparseCPU), stack);
}

// Only a non-blocking copy to or from dense pinned memory is still running when the call returns.
at::Tensor copy_from(const at::Tensor& from, const at::Tensor& to, bool non_blocking) {
  const char* name = "aten::copy_";
  if (to.numel() == 0) return to;
  auto stream = current_stream(from.is_cpu() ? to.device() : from.device());
  std::vector<Use> uses{use_of(from, false), use_of(to, true)};
  if (!from.is_cpu() && !to.is_cpu()) {  // between two devices, each one's stream waits for the other's
    stream_waits(stream, queued_on(current_stream(to.device())));
    launch(name, stream, uses);
    stream_waits(current_stream(to.device()), queued_on(stream));
  } else {
    const auto& host = from.is_cpu() ? from : to;
    bool direct = is_pinned(use_of(host, false).begin) && host.is_non_overlapping_and_dense();
    if (from.is_cpu() && !direct) {  // the host reads it now, into the driver's own buffer
      use_on_host(name, {uses.front()});
      uses.erase(uses.begin());
    }
    launch(name, stream, uses);
    if (!non_blocking || (to.is_cpu() && !direct)) host_waits(stream);
    static std::mutex counting;
    std::lock_guard lock(counting);
    if (from.is_cpu()) books(to.get_device()).bytes_in += to.nbytes();
    if (to.is_cpu()) books(from.get_device()).bytes_out += from.nbytes();
  }
  Unwatched scope;
  host_view(to).copy_(host_view(from));
  return to;
}

at::Scalar item(const at::Tensor& self) {
  launch("aten::item", current_stream(self.device()), {use_of(self, false)});
  host_waits(current_stream(self.device()));
  books(self.get_device()).syncs += 1;
  return host_view(self).item();
}

at::Tensor convolution(const at::Tensor& input, const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                       at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, bool transposed,
                       at::IntArrayRef output_padding, int64_t groups) {
  const char* name = "aten::convolution";
  check_same_device(input.device(), weight.device(), name);
  std::vector<Use> uses{use_of(input, false), use_of(weight, false)};
  if (bias && bias->defined()) uses.push_back(use_of(*bias, false));
  launch(name, current_stream(input.device()), uses);
  auto result = at::convolution(host_view(input), host_view(weight), host_view(bias.value_or(at::Tensor())), stride,
                                padding, dilation, transposed, output_padding, groups);
  return deliver(name, result, input.device());
}

void check_pinned_arguments(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
  if (any_pinned() && watching) {
    const auto& schema = op.schema();
    const auto* arguments = stack->data() + stack->size() - schema.arguments().size();
    std::vector<Use> uses;
    bool on_host = true;
    for (size_t i = 0; i < schema.arguments().size(); ++i) {
      auto value = arguments[i];
      map_tensors(value, [&](const at::Tensor& tensor) {
        on_host = on_host && tensor.is_cpu();
        if (on_host && tensor.layout() == at::kStrided) uses.push_back(use_of(tensor, is_written(schema, i, arguments)));
        return tensor;
      });
    }
    if (on_host) use_on_host(schema.name().c_str(), uses);
  }
  op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect), stack);
}

TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("_copy_from", copy_from);
  m.impl("_local_scalar_dense", item);
  m.impl("convolution_overrideable", convolution);
  // As on CUDA it is one kernel. The one for any backend has temporaries, and takes no channels-last input.
  m.impl("native_group_norm", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
  m.impl("convolution_backward", torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}

TORCH_LIBRARY_IMPL(aten, SparsePrivateUse1, m) {
  // These have a kernel for every backend, which would be taken before the fallback.
  for (const auto& name : c10::Dispatcher::singleton().getAllOpNamesForDispatchKey(c10::DispatchKey::SparseCPU)) {
    if (name.name.starts_with("aten::")) {
      m.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&run_sparse>());
    }
  }
}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

}  // namespace

// BackendSelect is the one dispatch key that every call on every thread passes through.
void watch_host_operators() {
  auto& dispatcher = c10::Dispatcher::singleton();
  static auto& library = *new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  auto names = dispatcher.getAllOpNamesForDispatchKey(c10::DispatchKey::CPU);
  names.push_back({"aten::copy_", ""});
  for (const auto& name : names) {
    auto op = dispatcher.findSchema(name);
    if (!op || !name.name.starts_with("aten::") || op->hasKernelForDispatchKey(c10::DispatchKey::BackendSelect)) continue;
    const auto& returns = op->schema().returns();
    bool is_view = !returns.empty() && returns[0].alias_info() && !returns[0].alias_info()->isWrite();
    if (is_view || op->hasTag(at::Tag::inplace_view) || name.name == "aten::is_set_to") continue;
    library.impl(c10::toString(name).c_str(), torch::CppFunction::makeFromBoxedFunction<&check_pinned_arguments>());
  }
}

}  // namespace sim

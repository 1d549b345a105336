#include "common/format/torch/torch_file.h"

#include <algorithm>
#include <span>

#include "common/format/byte_reader.h"
#include "common/format/torch/pickle.h"
#include "common/format/torch/zip.h"

namespace kvrelay {
namespace torch {
namespace {

using Kind = Value::Kind;

constexpr size_t kMaxRank = 8;
constexpr size_t kMaxTensors = 1 << 16;
constexpr std::string_view kRebuildTensor = "torch._utils._rebuild_tensor_v2";
constexpr std::string_view kRebuildParameter = "torch._utils._rebuild_parameter";
constexpr std::string_view kLegacyMagic = "\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr int kLegacyVersion = 1001;

// The element type of a storage class, as safetensors spells it. Empty for any other name.
std::string_view DtypeOf(std::string_view storage_class) {
  static constexpr std::pair<std::string_view, std::string_view> kDtypes[] = {
      {"torch.FloatStorage", "F32"},     {"torch.HalfStorage", "F16"},
      {"torch.BFloat16Storage", "BF16"}, {"torch.DoubleStorage", "F64"},
      {"torch.LongStorage", "I64"},      {"torch.IntStorage", "I32"},
      {"torch.ShortStorage", "I16"},     {"torch.CharStorage", "I8"},
      {"torch.ByteStorage", "U8"},       {"torch.BoolStorage", "BOOL"}};
  for (const auto& [name, dtype] : kDtypes) {
    if (name == storage_class) return dtype;
  }
  return {};
}

bool IsAllowed(std::string_view name) {
  return name == kRebuildTensor || name == kRebuildParameter || !DtypeOf(name).empty();
}

// A tensor as the pickle describes it. Offset and strides count elements.
struct View {
  std::string_view storage;  // its key
  std::string_view dtype;
  int64_t offset = 0;
  Shape shape;
  Shape strides;
};

using Views = std::map<std::string_view, View>;                 // by the tensor's name
using Storages = std::map<std::string_view, std::string_view>;  // bytes by key

absl::StatusOr<int64_t> ReadSize(const Value& value) {
  if (value.kind == Kind::kInteger && value.integer >= 0) return value.integer;
  return InvalidArgument("its offset, shape and strides must be non-negative integers");
}

absl::StatusOr<Shape> ReadSizes(const Value& value) {
  if (value.kind != Kind::kSequence || value.items.size() > kMaxRank) {
    return InvalidArgument("its shape and strides must be tuples of at most ", kMaxRank);
  }
  Shape sizes;
  for (const Value* item : value.items) {
    KVRELAY_ASSIGN_OR_RETURN(const int64_t size, ReadSize(*item));
    sizes.push_back(size);
  }
  return sizes;
}

// The id is ("storage", class, key, device, number of elements), and in the legacy format None.
absl::Status ReadStorageId(const Value& storage, View& view) {
  if (storage.kind != Kind::kPersistent) return InvalidArgument("it has no storage");
  const std::span<const Value* const> id = storage.items[0]->items;
  if (id.size() < 5 || id[0]->text != "storage" || DtypeOf(id[1]->text).empty() ||
      id[2]->kind != Kind::kString) {
    return InvalidArgument("the id of its storage is malformed");
  }
  if (id.size() > 5 && id[5]->kind != Kind::kNone) {
    return Unimplemented("its storage is a view of another, as before PyTorch 0.4; save it again");
  }
  view.dtype = DtypeOf(id[1]->text);
  view.storage = id[2]->text;
  return absl::OkStatus();
}

// Nothing unless `value` is a call of `function`.
std::span<const Value* const> ArgumentsOf(const Value& value, std::string_view function) {
  if (value.kind != Kind::kCall || value.items[0]->text != function) return {};
  return value.items[1]->items;
}

// The arguments are storage, offset, shape, strides, requires_grad, hooks and maybe flags.
absl::StatusOr<View> ReadView(const Value& value) {
  const auto parameter = ArgumentsOf(value, kRebuildParameter);
  const auto arguments = ArgumentsOf(parameter.empty() ? value : *parameter[0], kRebuildTensor);
  if (arguments.size() < 4) {
    return InvalidArgument("it is not a tensor; save the model's state_dict() and nothing else");
  }
  if (arguments.size() > 6 && !arguments[6]->items.empty()) {
    return Unimplemented("it is a negated or conjugated view; save a clone of it");
  }
  View view;
  KVRELAY_RETURN_IF_ERROR(ReadStorageId(*arguments[0], view));
  KVRELAY_ASSIGN_OR_RETURN(view.offset, ReadSize(*arguments[1]));
  KVRELAY_ASSIGN_OR_RETURN(view.shape, ReadSizes(*arguments[2]));
  KVRELAY_ASSIGN_OR_RETURN(view.strides, ReadSizes(*arguments[3]));
  if (view.shape.size() == view.strides.size()) return view;
  return InvalidArgument("its shape and strides differ in length");
}

absl::StatusOr<Views> ReadViews(PickleReader& reader, std::string_view& input) {
  KVRELAY_ASSIGN_OR_RETURN(const Value* const dict, reader.Read(input, IsAllowed));
  if (dict->kind != Kind::kDict || dict->items.size() > 2 * kMaxTensors) {
    return InvalidArgument("it must hold a dictionary of at most ", kMaxTensors, " tensors");
  }
  Views views;
  for (size_t i = 0; i < dict->items.size(); i += 2) {
    const Value& name = *dict->items[i];
    if (name.kind != Kind::kString) return InvalidArgument("a tensor's name is not a string");
    absl::StatusOr<View> view = ReadView(*dict->items[i + 1]);
    if (!view.ok()) return Annotate(view.status(), Cat("entry ", name.text));
    if (!views.emplace(name.text, *std::move(view)).second) {
      return InvalidArgument("there are two tensors named ", name.text);
    }
  }
  return views;
}

// The size of the tensor, once all of it is known to lie within its storage.
absl::StatusOr<int64_t> CheckedSizeBytes(const View& view, std::string_view storage) {
  if (std::ranges::count(view.shape, 0) > 0) return 0;
  int64_t size_bytes = ElementSize(view.dtype);
  const int64_t num_stored = std::ssize(storage) / size_bytes;
  int64_t last = view.offset;
  bool overflows = false;
  for (size_t i = 0; i < view.shape.size(); ++i) {
    int64_t reach = 0;
    overflows |= __builtin_mul_overflow(view.shape[i] - 1, view.strides[i], &reach);
    overflows |= __builtin_add_overflow(last, reach, &last);
    overflows |= __builtin_mul_overflow(size_bytes, view.shape[i], &size_bytes);
  }
  if (!overflows && last < num_stored) return size_bytes;
  return InvalidArgument("the shape ", FormatShape(view.shape), " with strides ",
                         FormatShape(view.strides), " at offset ", view.offset,
                         " does not fit its storage of ", num_stored, " elements");
}

bool IsRowMajor(const View& view) {
  int64_t stride = 1;
  for (size_t i = view.shape.size(); i-- > 0;) {
    if (view.shape[i] != 1 && view.strides[i] != stride) return false;
    stride *= view.shape[i];
  }
  return true;
}

std::string CopyRowMajor(const View& view, std::string_view storage, int64_t size_bytes) {
  const int element_size = ElementSize(view.dtype);
  std::string copy(size_bytes, '\0');
  Shape index(view.shape.size());
  int64_t source = view.offset;
  for (int64_t target = 0; target < size_bytes; target += element_size) {
    std::memcpy(&copy[target], &storage[source * element_size], element_size);
    for (size_t i = index.size(); i-- > 0;) {
      if (++index[i] < view.shape[i]) {
        source += view.strides[i];
        break;
      }
      source -= (view.shape[i] - 1) * view.strides[i];
      index[i] = 0;
    }
  }
  return copy;
}

// Turns each view into a tensor, copying it if it is not stored row by row.
class Resolver {
 public:
  // Twice the file, since tied weights are two views of one storage.
  Resolver(const Storages& storages, std::string_view file)
      : storages_(storages), spare_bytes_(2 * std::ssize(file)) {}

  absl::StatusOr<TorchFile> Resolve(const Views& views) && {
    for (const auto& [name, view] : views) {
      const absl::StatusOr<std::string_view> bytes = BytesOf(view);
      if (!bytes.ok()) return Annotate(bytes.status(), Cat("tensor ", name));
      result_.tensors.emplace(name, Tensor{std::string(view.dtype), view.shape, *bytes});
    }
    return std::move(result_);
  }

 private:
  absl::StatusOr<std::string_view> BytesOf(const View& view) {
    const auto found = storages_.find(view.storage);
    if (found == storages_.end()) {
      return InvalidArgument("its storage ", view.storage, " is not in the file");
    }
    const std::string_view storage = found->second;
    KVRELAY_ASSIGN_OR_RETURN(const int64_t size_bytes, CheckedSizeBytes(view, storage));
    if (size_bytes == 0) return storage.substr(0, 0);
    if (IsRowMajor(view)) return storage.substr(view.offset * ElementSize(view.dtype), size_bytes);
    if (size_bytes > spare_bytes_) {
      return Unimplemented("its strides ", FormatShape(view.strides), " repeat elements to over ",
                           "twice the size of the file; save it after calling contiguous()");
    }
    spare_bytes_ -= size_bytes;
    return result_.copies.emplace_back(CopyRowMajor(view, storage, size_bytes));
  }

  const Storages& storages_;
  int64_t spare_bytes_;
  TorchFile result_;
};

absl::Status BigEndian() {
  return Unimplemented("it was saved on a big-endian machine; save it again as safetensors");
}

// The members are in one folder of any name: data.pkl, byteorder, and data/<key> for each storage.
absl::StatusOr<TorchFile> ParseArchive(std::string_view file) {
  KVRELAY_ASSIGN_OR_RETURN(const ZipMembers members, ListZip(file));
  std::string_view pickle;
  Storages storages;
  for (const auto& [path, contents] : members) {
    const std::string_view name = path.substr(path.find('/') + 1);
    if (name == "data.pkl") pickle = contents;
    if (name == "byteorder" && contents != "little") return BigEndian();
    if (name.starts_with("data/") && !storages.emplace(name.substr(5), contents).second) {
      return InvalidArgument("the archive has ", name, " in two folders");
    }
  }
  if (pickle.empty()) return InvalidArgument("the archive has no data.pkl, so it is not PyTorch's");
  PickleReader reader;
  KVRELAY_ASSIGN_OR_RETURN(const Views views, ReadViews(reader, pickle));
  return Resolver(storages, file).Resolve(views);
}

// Three pickles: a magic number, a version and a description of the machine.
absl::Status SkipLegacyHeader(PickleReader& reader, std::string_view& input) {
  const absl::StatusOr<const Value*> magic = reader.Read(input, IsAllowed);
  if (!magic.ok() || (*magic)->text != kLegacyMagic) {
    return InvalidArgument("not a PyTorch checkpoint: it begins like neither of its formats");
  }
  KVRELAY_ASSIGN_OR_RETURN(const Value* const version, reader.Read(input, IsAllowed));
  if (version->integer != kLegacyVersion) {
    return Unimplemented("version ", version->integer, " of PyTorch's format is unknown");
  }
  KVRELAY_ASSIGN_OR_RETURN(const Value* const machine, reader.Read(input, IsAllowed));
  for (size_t i = 0; i + 1 < machine->items.size(); i += 2) {
    if (machine->items[i]->text != "little_endian") continue;
    if (machine->items[i + 1]->integer == 0) return BigEndian();
  }
  return absl::OkStatus();
}

// After the state dict comes a list of keys, and then each one's count of elements and bytes.
absl::StatusOr<TorchFile> ParseLegacy(std::string_view file) {
  PickleReader reader;
  std::string_view input = file;
  KVRELAY_RETURN_IF_ERROR(SkipLegacyHeader(reader, input));
  KVRELAY_ASSIGN_OR_RETURN(const Views views, ReadViews(reader, input));
  std::map<std::string_view, int> element_sizes;
  for (const auto& [name, view] : views) element_sizes[view.storage] = ElementSize(view.dtype);

  KVRELAY_ASSIGN_OR_RETURN(const Value* const keys, reader.Read(input, IsAllowed));
  Storages storages;
  for (const Value* key : keys->items) {
    const auto element_size = element_sizes.find(key->text);
    if (element_size == element_sizes.end()) {
      return InvalidArgument("the storage ", key->text, " belongs to no tensor");
    }
    KVRELAY_ASSIGN_OR_RETURN(const uint64_t num_elements, TakeInteger(input, 8));
    if (num_elements > input.size()) return Truncated();
    KVRELAY_ASSIGN_OR_RETURN(storages[key->text], Take(input, num_elements * element_size->second));
  }
  return Resolver(storages, file).Resolve(views);
}

}  // namespace
}  // namespace torch

absl::StatusOr<TorchFile> ParseTorchFile(std::string_view file) {
  KVRELAY_RETURN_IF_ERROR(CheckNotLfsPointer(file));
  return torch::IsZip(file) ? torch::ParseArchive(file) : torch::ParseLegacy(file);
}

}  // namespace kvrelay

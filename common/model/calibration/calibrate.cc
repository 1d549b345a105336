#include "common/model/calibration/calibrate.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <new>
#include <set>
#include <stdexcept>
#include <utility>
#include <vector>

#include "common/base/status.h"
#include "common/model/calibration/calibration_progress.h"
#include "common/model/calibration/product_hook.h"
#include "common/model/calibration/quantize_for_inputs.h"
#include "common/model/calibration/sample_text.h"
#include "common/model/fill_request.h"
#include "common/model/offload_folder.h"
#include "common/model/planned_decoder.h"

namespace kvrelay {
namespace {

using TakeProjection =
    absl::FunctionRef<absl::Status(const WeightRequest&, const QuantizedMatrix&)>;

// Where the first two stages end on the progress bar.
constexpr double kRoughModelLoaded = 0.05;
constexpr double kTextWritten = 0.4;

// Fewer rows than a group has inputs show correlations that are mere chance. An expert that gets so
// few is quantised as if nothing were known of its inputs.
constexpr int kMinExpertRows = 1024;

// Every machine must compute the same bits, so the arithmetic is fixed here, and not by any flag.
absl::StatusOr<std::unique_ptr<Backend>> CreateCalibrationBackend(const CpuOptions& options) {
  CpuBackendResult result = CreateCpuBackend({.num_threads = options.num_threads,
                                              .target = options.target,
                                              .weight_store = options.weight_store,
                                              .activations = DType::kBF16,
                                              .emulates_fma = true});
  if (result.backend) return std::move(result.backend);
  return Error(absl::StatusCode::kFailedPrecondition,
               "cannot calibrate int4 weights on the CPU: ", absl::StrJoin(result.problems, "; "),
               "; use --weights int8");
}

// Stands in a decoder for a projection that is yet to be quantised.
struct PendingProjection final : Matrix {
  PendingProjection(const WeightRequest& request, const QuantizedMatrix& shape)
      : request(request), shape(shape) {}

  int num_rows() const override { return shape.num_rows; }
  int num_cols() const override { return shape.num_cols; }
  int64_t size_bytes() const override { return shape.size_bytes(); }

  const WeightRequest& request;
  const QuantizedMatrix shape;
};

// Fills a request on the CPU, without calibration.
absl::Status FillRoughly(const PlannedDecoder& planned, const WeightRequest& request,
                         Backend& cpu) {
  WeightCache no_cache("");
  const WeightHolder holder{&request, &cpu};
  absl::Status status = FillRequest(planned, request, FormatOf(request, WeightFormat::kInt4),
                                    {&holder, 1}, no_cache, "");
  planned.source.ReleasePages();
  return status;
}

class Calibration {
 public:
  Calibration(const DecoderConfig& config, const WeightSource& source, const CpuOptions& options,
              const CalibrationFiles& files)
      : config_(config), source_(source), options_(options), files_(files) {}

  absl::Status Run(TakeProjection take) {
    SampleText text(config_);
    KVRELAY_RETURN_IF_ERROR(files_.cache.Get(files_.TextName(),
                                             std::as_writable_bytes(std::span(text.tokens)),
                                             [&] { return Write(text); }));
    KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> cpu,
                             CreateCalibrationBackend(options_));
    return QuantizeProjections(text, *cpu, take);
  }

 private:
  absl::Status Write(SampleText& text) {
    if (files_.spill_folder.empty()) return WriteWith(options_, text);
    const std::string what = "cannot calibrate with temporary files in --weight-cache";
    try {
      return Annotate(WriteWithSpill(text), what);
    } catch (const std::runtime_error& error) {
      return Error(absl::StatusCode::kFailedPrecondition, what, ": ", error.what());
    }
  }

  absl::Status WriteWithSpill(SampleText& text) {
    CpuOptions options = options_;
    const absl::Cleanup remove_spill = [&] {
      std::error_code ignored;
      std::filesystem::remove_all(files_.spill_folder, ignored);
    };
    KVRELAY_ASSIGN_OR_RETURN(options.weight_store, OpenOffloadFolder(files_.spill_folder));
    return WriteWith(options, text);
  }

  absl::Status WriteWith(const CpuOptions& options, SampleText& text) {
    KVRELAY_ASSIGN_OR_RETURN(const std::unique_ptr<Backend> cpu, CreateCalibrationBackend(options));
    KVRELAY_ASSIGN_OR_RETURN(const PlannedDecoder rough, PlanDecoder(config_, source_));
    const std::vector<WeightRequest>& requests = rough.plan.requests();
    for (size_t i = 0; i < requests.size(); ++i) {
      KVRELAY_RETURN_IF_ERROR(FillRoughly(rough, requests[i], *cpu));
      progress_.Update(kRoughModelLoaded * i / requests.size());
    }
    KVRELAY_RETURN_IF_ERROR(source_.CheckUnchanged());
    WriteSampleText(*rough.decoder, *cpu, text, [&](double share) {
      progress_.Update(kRoughModelLoaded + (kTextWritten - kRoughModelLoaded) * share);
    });
    return absl::OkStatus();
  }

  absl::Status QuantizeProjections(SampleText& text, Backend& cpu, TakeProjection take) {
    KVRELAY_ASSIGN_OR_RETURN(const PlannedDecoder planned, PlanDecoder(config_, source_));
    for (const WeightRequest& request : planned.plan.requests()) {
      if (request.kind == WeightRequest::Kind::kProjection) {
        *request.matrix = std::make_unique<PendingProjection>(
            request, QuantizedShape(planned.ShapesOf(request), WeightFormat::kInt4));
      } else {
        KVRELAY_RETURN_IF_ERROR(FillRoughly(planned, request, cpu));
      }
    }

    absl::Status status;
    std::set<const WeightRequest*> done;
    const double num_projections = std::ranges::count(
        planned.plan.requests(), WeightRequest::Kind::kProjection, &WeightRequest::kind);
    ProductHook hook(cpu, [&](MatMulOp product) {
      if (!status.ok()) return;
      const auto* const pending = dynamic_cast<const PendingProjection*>(product.weights);
      if (!pending) return cpu.Run(product);
      const auto matrix = QuantizeProjection(planned, pending->request, product.x, cpu, take);
      status = matrix.status();
      if (!status.ok()) return;
      product.weights = matrix->get();
      cpu.Run(product);
      done.insert(&pending->request);
      progress_.Update(kTextWritten + (1 - kTextWritten) * std::ssize(done) / num_projections);
    });
    RunLayerByLayer(planned, text, hook, cpu, status);
    KVRELAY_RETURN_IF_ERROR(status);
    for (const WeightRequest& request : planned.plan.requests()) {
      if (!request.is_expert || request.matrix == nullptr || done.contains(&request)) continue;
      // No token has chosen this expert.
      KVRELAY_RETURN_IF_ERROR(QuantizeProjection(planned, request, {}, cpu, take).status());
    }
    return absl::OkStatus();
  }

  // Runs the whole text through one layer after another, until `hook` sets `status` to an error.
  void RunLayerByLayer(const PlannedDecoder& planned, SampleText& text, Backend& hook, Backend& cpu,
                       const absl::Status& status) {
    Batch batch = SampleStores::CreateBatch();
    for (int i = 0; i < text.num_sequences; ++i) {
      SampleStores::Add(i, text.sequence(i), /*num_past=*/0, /*wants_logits=*/false, batch);
    }
    ScratchRows stream_memory(cpu);
    const Rows stream = stream_memory.Get(std::ssize(text.tokens), config_.stream_size());
    planned.decoder->EmbedBatch(hook, batch, stream);
    // The tables are large, and of no further use.
    for (const WeightRequest& request : planned.plan.requests()) {
      if (request.kind == WeightRequest::Kind::kTokenTable ||
          request.kind == WeightRequest::Kind::kPositionTable) {
        request.matrix->reset();
      }
    }
    SampleStores stores(config_, cpu, text.num_sequences);
    for (int layer = 0; layer < config_.num_layers() && status.ok(); ++layer) {
      stores.KeepFrom(layer);
      Workspace workspace = planned.decoder->CreateWorkspace(hook, layer, layer + 1);
      stores.Plan(batch, workspace);
      planned.decoder->RunWholeLayers(workspace, stream);
    }
  }

  // Gives the result to `take`, and returns a copy on `cpu`.
  absl::StatusOr<std::unique_ptr<Matrix>> QuantizeProjection(const PlannedDecoder& planned,
                                                             const WeightRequest& request,
                                                             Rows inputs, Backend& cpu,
                                                             TakeProjection take) {
    QuantizedMatrix matrix = QuantizedShape(planned.ShapesOf(request), WeightFormat::kInt4);
    std::vector<float> zeros(matrix.num_cols);
    if (request.is_expert && inputs.num_rows < kMinExpertRows) {
      inputs = {zeros.data(), 1, matrix.num_cols, matrix.num_cols};
    }
    std::vector<std::byte> bytes(matrix.size_bytes());
    KVRELAY_RETURN_IF_ERROR(files_.cache.Get(files_.NameOf(request), bytes, [&] {
      QuantizeForInputs(planned.Read(request), inputs, cpu, pool_, bytes.data());
      source_.ReleasePages();
      return source_.CheckUnchanged();
    }));
    matrix.data = bytes.data();
    KVRELAY_RETURN_IF_ERROR(take(request, matrix));
    return cpu.PackQuantized(matrix);
  }

  const DecoderConfig& config_;
  const WeightSource& source_;
  const CpuOptions& options_;
  const CalibrationFiles& files_;
  ThreadPool pool_{options_.num_threads};
  CalibrationProgress progress_{stderr};
};

}  // namespace

absl::Status Calibrate(const DecoderConfig& config, const WeightSource& source,
                       const CpuOptions& options, const CalibrationFiles& files,
                       TakeProjection take) try {
  return Calibration(config, source, options, files).Run(take);
} catch (const std::bad_alloc&) {
  return Error(absl::StatusCode::kResourceExhausted,
               "there is not enough host memory to calibrate int4 weights; free some, or copy the "
               "--weight-cache folder from a larger machine that has loaded this model");
}

}  // namespace kvrelay

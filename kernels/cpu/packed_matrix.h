#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "kernels/cpu/strided_copy.h"
#include "kernels/cpu/thread_pool.h"
#include "kernels/mapped_memory.h"
#include "kernels/ops.h"
#include "kernels/quantized.h"
#include "kernels/weight_store.h"

namespace kvrelay {

// Places matrices end to end, so that small ones share huge pages. A slab goes back to the system
// with the last matrix in it.
class WeightArena {
 public:
  // Zeroed, and aligned to a cache line.
  std::shared_ptr<std::byte> Allocate(int64_t size_bytes);

 private:
  std::weak_ptr<MappedMemory> slab_;
  int64_t used_bytes_ = 0;
};

// Weights in host memory, in one of the two layouts below.
class CpuMatrix : public Matrix {
 public:
  virtual const std::byte* data() const = 0;

  // Writes or adds the weights of one output to out[0, num_cols()).
  virtual void ReadRow(int row, WriteMode mode, float* out) const = 0;
};

// Weights as [panel][depth][2 * num_lanes], padded with zeros. A panel holds two vectors' worth of
// outputs, so that each lane sums one output. In bf16 the two vectors are interleaved: a shift
// widens the first and a mask the second.
class PackedMatrix final : public CpuMatrix {
 public:
  PackedMatrix(std::span<const HostMatrix> parts, int num_lanes, WeightArena& arena,
               ThreadPool& pool);
  // The same bytes, held by `store`. Only a few panels are in memory at a time.
  PackedMatrix(std::span<const HostMatrix> parts, int num_lanes, WeightStore& store,
               ThreadPool& pool);

  int num_rows() const override { return num_rows_; }
  int num_cols() const override { return num_cols_; }
  int64_t size_bytes() const override { return num_panels() * panel_bytes(); }
  const std::byte* data() const override { return data_.get(); }
  void ReadRow(int row, WriteMode mode, float* out) const override;

  DType dtype() const { return dtype_; }
  int depth() const;
  int num_panels() const { return DivideUp(num_rows_, panel_width_); }

 private:
  // Sets the shape and type, and allocates nothing.
  PackedMatrix(std::span<const HostMatrix> parts, int num_lanes);

  int64_t panel_bytes() const { return int64_t{depth()} * panel_width_ * SizeOf(dtype_); }
  // Where a row starts within its panel, in bytes.
  int64_t OffsetInPanel(int row) const;
  // `out` has zeroed room for the panels.
  void Pack(std::span<const HostMatrix> parts, Range panels, std::byte* out,
            ThreadPool& pool) const;
  void PackPanel(std::span<const HostMatrix> parts, int panel, std::byte* out) const;

  int panel_width_;
  int num_rows_ = 0;
  int num_cols_;
  DType dtype_;
  std::shared_ptr<const std::byte> data_;
};

// A copy of quantised weights, which the kernels read in the layout of quantized.h.
class PackedQuantized final : public CpuMatrix {
 public:
  PackedQuantized(const QuantizedMatrix& weights, WeightArena& arena);
  PackedQuantized(const QuantizedMatrix& weights, WeightStore& store);

  int num_rows() const override { return view_.num_rows; }
  int num_cols() const override { return view_.num_cols; }
  int64_t size_bytes() const override { return view_.size_bytes(); }
  const std::byte* data() const override { return view_.data; }
  void ReadRow(int row, WriteMode mode, float* out) const override {
    view_.ReadRow(row, mode == WriteMode::kAdd, out);
  }

  const QuantizedMatrix& view() const { return view_; }

 private:
  std::shared_ptr<const std::byte> data_;
  QuantizedMatrix view_;
};

}  // namespace kvrelay

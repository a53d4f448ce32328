// The example's saxpy behind TVM's calling convention.
#include <tvm/ffi/container/tensor.h>
#include <tvm/ffi/function.h>
#include <tvm/ffi/string.h>

#include <string>

#include "../examples/saxpy.c"

void resident(tvm::ffi::TensorView x, tvm::ffi::TensorView y, double a) {
  saxpy(static_cast<const float*>(x.data_ptr()), static_cast<float*>(y.data_ptr()), x.size(0), a);
}

// One round trip for the whole job, which TVM's tensors would take four for.
tvm::ffi::Bytes by_value(tvm::ffi::Bytes x, tvm::ffi::Bytes y, double a) {
  std::string result(y.data(), y.size());
  saxpy(reinterpret_cast<const float*>(x.data()), reinterpret_cast<float*>(result.data()), x.size() / 4, a);
  return tvm::ffi::Bytes(std::move(result));
}

TVM_FFI_DLL_EXPORT_TYPED_FUNC(resident, resident);
TVM_FFI_DLL_EXPORT_TYPED_FUNC(by_value, by_value);

// Implements core/runtime.h with CUDA's runtime: it queries devices, and launches kernels on
// torch's current stream. The tests' emulator replaces this file.
#include "core/runtime.h"

#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <mutex>
#include <set>

#include "families/finalize/finalize.h"

namespace fusednorm::runtime {
namespace {

constexpr int kDefaultSharedBytes = 48 * 1024;

int attribute(cudaDeviceAttr which, int device) {
  int value = 0;
  C10_CUDA_CHECK(cudaDeviceGetAttribute(&value, which, device));
  return value;
}

// A kernel must opt in, once on each device, to use more than the default amount of shared memory.
void allow_all_shared_memory(int device, const void* kernel) {
  static std::mutex mutex;
  static std::set<std::pair<int, const void*>> allowed;
  const std::lock_guard lock(mutex);
  if (allowed.count({device, kernel})) return;
  C10_CUDA_CHECK(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                      attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device)));
  allowed.insert({device, kernel});
}

// The result points into `attributes`, which must therefore outlive it.
cudaLaunchConfig_t configure(int device, const Launch& launch,
                             cudaLaunchAttribute (&attributes)[2]) {
  if (launch.shared_bytes > kDefaultSharedBytes) allow_all_shared_memory(device, launch.kernel);
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(launch.grid[0], launch.grid[1]);
  config.blockDim = dim3(launch.block[0], launch.block[1]);
  config.dynamicSmemBytes = launch.shared_bytes;
  config.attrs = attributes;
  if (launch.clustered) {
    cudaLaunchAttribute& cluster = attributes[config.numAttrs++];
    cluster.id = cudaLaunchAttributeClusterDimension;
    cluster.val.clusterDim = {1, launch.grid[1], 1};
  }
  if (launch.is_dependent) {
    cudaLaunchAttribute& overlap = attributes[config.numAttrs++];
    overlap.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    overlap.val.programmaticStreamSerializationAllowed = 1;
  }
  return config;
}

}  // namespace

const char* const kDeviceType = "cuda";

std::string probe(int device) {
  const c10::cuda::CUDAGuard guard(static_cast<c10::DeviceIndex>(device));
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, finalize_kernel());
  for (const cudaError_t unfit : {cudaErrorNoKernelImageForDevice, cudaErrorInvalidDeviceFunction,
                                  cudaErrorUnsupportedPtxVersion, cudaErrorJitCompilerNotFound,
                                  cudaErrorJitCompilationDisabled}) {
    if (error == unfit) return (void)cudaGetLastError(), cudaGetErrorString(error);
  }
  C10_CUDA_CHECK(error);  // Any other error, such as a lack of memory, may be temporary.
  return "";
}

DeviceFacts query_device(int device) {
  cudaFuncAttributes compiled;
  C10_CUDA_CHECK(cudaFuncGetAttributes(&compiled, finalize_kernel()));
  DeviceFacts facts;
  facts.l2_bytes = attribute(cudaDevAttrL2CacheSize, device);
  facts.multiprocessors = attribute(cudaDevAttrMultiProcessorCount, device);
  facts.resident_threads = attribute(cudaDevAttrMaxThreadsPerMultiProcessor, device);
  facts.shared_bytes = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin, device);
  facts.has_dependent_launch = compiled.ptxVersion >= 90;
  facts.clusters = compiled.ptxVersion >= 90 && attribute(cudaDevAttrClusterLaunch, device);
  facts.paces =
      compiled.ptxVersion >= 90 && attribute(cudaDevAttrComputeCapabilityMajor, device) == 9;
  // The bus moves its width, in bits, twice in each cycle of its own clock.
  facts.bytes_per_cycle = attribute(cudaDevAttrGlobalMemoryBusWidth, device) / 4.f *
                          attribute(cudaDevAttrMemoryClockRate, device) /
                          attribute(cudaDevAttrClockRate, device) / facts.multiprocessors;
  facts.resident_clusters[1] = facts.multiprocessors;
  // A cluster cannot span two groups of multiprocessors, whose sizes only the driver knows.
  for (unsigned size = 2; facts.clusters && size <= kMaxCluster; ++size) {
    cudaLaunchAttribute attributes[2];
    // A block that takes all of the shared memory has its multiprocessor to itself.
    Launch widest{finalize_kernel(), /*grid=*/{1, size}, /*block=*/{kWarpSize, 1}};
    widest.shared_bytes = facts.shared_bytes;
    widest.clustered = true;
    const cudaLaunchConfig_t config = configure(device, widest, attributes);
    int& resident = facts.resident_clusters[size];
    if (cudaOccupancyMaxActiveClusters(&resident, widest.kernel, &config) != cudaSuccess) {
      (void)cudaGetLastError();
      resident = 0;
    }
  }
  return facts;
}

void launch(int device, const Launch& launch, const void* params) {
  cudaLaunchAttribute attributes[2];
  cudaLaunchConfig_t config = configure(device, launch, attributes);
  config.stream = c10::cuda::getCurrentCUDAStream(static_cast<c10::DeviceIndex>(device));
  void* arguments[] = {const_cast<void*>(params)};
  C10_CUDA_CHECK(cudaLaunchKernelExC(&config, launch.kernel, arguments));
}

}  // namespace fusednorm::runtime

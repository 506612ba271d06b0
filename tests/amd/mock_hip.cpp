// HIP's runtime and compiler as one library, with the signatures of hip_runtime_api.h and hiprtc.h. It runs nothing,
// writes each call to a journal, and refuses what the real ones would.
#include <cstdio>
#include <cstring>
#include <string>

namespace {

enum Status { kSuccess, kInvalidValue = 1, kCompilation = 6, kInvalidImage = 200, kNotFound = 500, kCapturing = 900 };
enum CaptureMode { kGlobal, kThreadLocal, kRelaxed };
enum Attribute { kMaxThreads, kSharedBytes, kConstantBytes, kLocalBytes, kRegisters };

struct Program {
  std::string log, code;
};
struct Module {
  int device;
};

// A code object for `void probe(const float*, float*)`, as far as anything here reads one.
const char kCode[] = "\177ELF<ws parameters>\0P\0\0\0\1\0\0\0P\0\0\0\1\0\0\0\0\0\0\0\0\0\0";

std::string journal;
int device;
CaptureMode mode;

template <class... Values>
void note(const char* format, Values... values) {
  char line[4096];
  snprintf(line, sizeof line, format, values...);
  journal += std::string(line) + "\n";
}

}  // namespace

extern "C" {

bool mock_capturing, mock_broken;
int mock_programs;
const char* mock_journal() {
  static std::string taken;
  taken = journal, journal.clear();
  return taken.c_str();
}

const char* hipGetErrorString(Status status) { return status == kInvalidValue ? "invalid argument" : "refused"; }
Status hipGetDevice(int* deviceId) { return *deviceId = device, kSuccess; }
Status hipSetDevice(int deviceId) { return device = deviceId, kSuccess; }
Status hipThreadExchangeStreamCaptureMode(CaptureMode* other) { return std::swap(mode, *other), kSuccess; }

Status hipModuleLoadData(Module** module, const void* image) {
  if (mock_capturing && mode != kRelaxed) return kCapturing;
  if (memcmp(image, kCode, sizeof kCode)) return kInvalidImage;
  return *module = new Module{device}, kSuccess;
}

Status hipModuleGetFunction(Module** function, Module* module, const char* kname) {
  return *function = module, strcmp(kname, "probe") ? kNotFound : kSuccess;
}

Status hipFuncGetAttribute(int* value, Attribute attrib, Module* hfunc) {
  const int values[] = {256, 1024, -1, 8, 40};
  return *value = values[attrib], hfunc->device == device ? kSuccess : kInvalidValue;
}

Status hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* numBlocks, Module*, int blockSize, size_t dynShared) {
  return *numBlocks = 65536 / (dynShared + blockSize), kSuccess;
}

Status hipModuleLaunchKernel(Module* f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ, unsigned blockDimX,
                             unsigned blockDimY, unsigned blockDimZ, unsigned sharedMemBytes, void* stream,
                             void** kernelParams, void** extra) {
  if (mock_broken || f->device != device || extra) return kInvalidValue;
  note("grid %u %u %u, block %u %u %u, shared %u, stream %p, arguments %p %p, mode %d", gridDimX, gridDimY, gridDimZ,
       blockDimX, blockDimY, blockDimZ, sharedMemBytes, stream, *static_cast<void**>(kernelParams[0]),
       *static_cast<void**>(kernelParams[1]), mode);
  return kSuccess;
}

const char* hiprtcGetErrorString(Status) { return "HIPRTC_ERROR_COMPILATION"; }
Status hiprtcVersion(int* major, int* minor) { return *major = 9, *minor = 0, kSuccess; }

Status hiprtcCreateProgram(Program** prog, const char* src, const char* name, int numHeaders, const char**,
                           const char**) {
  if (!*src || !*name || numHeaders) return kInvalidValue;
  note("%s", src);
  return *prog = new Program, ++mock_programs, kSuccess;
}

Status hiprtcCompileProgram(Program* prog, int numOptions, const char** options) {
  for (int i = 0; i < numOptions; ++i) note("%s", options[i]);
  if (mock_broken) return prog->log = "error: no such type", kCompilation;
  return prog->code.assign(kCode, sizeof kCode), kSuccess;
}

Status hiprtcGetProgramLogSize(Program* prog, size_t* logSizeRet) { return *logSizeRet = prog->log.size(), kSuccess; }
Status hiprtcGetProgramLog(Program* prog, char* log) { return prog->log.copy(log, prog->log.size()), kSuccess; }
Status hiprtcGetCodeSize(Program* prog, size_t* codeSizeRet) { return *codeSizeRet = prog->code.size(), kSuccess; }
Status hiprtcGetCode(Program* prog, char* code) { return prog->code.copy(code, prog->code.size()), kSuccess; }
Status hiprtcDestroyProgram(Program** prog) { return delete *prog, --mock_programs, kSuccess; }
}

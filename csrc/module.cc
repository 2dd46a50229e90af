// The Python face of the core, on the stable ABI. It sees addresses, lengths and dtype codes,
// and is linked to no framework. roundel/_kernels/_core.pyi describes every call.
#include <Python.h>
#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#include <new>

#include "collectives.h"
#include "dlpack.h"
#include "finite.h"
#include "heartbeat.h"
#include "quantize.h"

namespace roundel {
namespace {

// Raise it with any change to a call or a packed layout; native.py refuses another number.
constexpr int kInterface = 7;

// Reads positional arguments in turn. After a bad one, `ok` is false and an exception is set.
class Arguments {
 public:
  Arguments(PyObject* const* args, Py_ssize_t given, Py_ssize_t wanted) : next_(args) {
    require(given == wanted, "wrong number of arguments");
  }

  bool require(bool condition, const char* message) {
    if (ok && !condition) {
      PyErr_SetString(PyExc_ValueError, message);
      ok = false;
    }
    return ok;
  }

  uint64_t number() {
    if (!ok) return 0;
    uint64_t value = PyLong_AsUnsignedLongLong(*next_++);
    if (value == uint64_t(-1) && PyErr_Occurred()) ok = false;
    return value;
  }

  double real() {
    if (!ok) return 0;
    double value = PyFloat_AsDouble(*next_++);
    if (value == -1 && PyErr_Occurred()) ok = false;
    return value;
  }

  int bits() {
    uint64_t value = number();
    require(value == 8 || value == 4 || value == 2, "not 8, 4 or 2 bits");
    return int(value);
  }

  Dtype floating_type() {
    uint64_t code = number();
    bool floating = code >= uint64_t(Dtype::F16) && code <= uint64_t(Dtype::F64);
    return require(floating, "not a real floating type") ? Dtype(code) : Dtype::F32;
  }

  char* address() { return reinterpret_cast<char*>(number()); }
  float* floats() { return reinterpret_cast<float*>(number()); }

  // A bytes object, read as an array of T.
  template <class T>
  const T* array(size_t& length) {
    char* data = nullptr;
    Py_ssize_t bytes = 0;
    if (ok && PyBytes_AsStringAndSize(*next_++, &data, &bytes) < 0) ok = false;
    length = bytes / sizeof(T);
    return reinterpret_cast<const T*>(data);
  }

  template <class T>
  const T* exactly(size_t wanted) {
    size_t length;
    const T* data = array<T>(length);
    require(length == wanted, "an array has the wrong length");
    return data;
  }

  Reduction reduction() {
    const Reduction* packed = exactly<Reduction>(1);
    return require(ok && is_valid(*packed), "not a valid reduction") ? *packed : Reduction{};
  }

  Spans spans(size_t width) {
    Spans list{nullptr, 0, width};
    list.spans = array<Span>(list.length);
    return list;
  }

  // One count for each of `size` ranks, which together lie inside `within` from `start` on.
  const uint64_t* counts(int size, const Spans& within, uint64_t start) {
    const uint64_t* each = exactly<uint64_t>(size);
    for (int i = 0; ok && i < size; ++i) start += each[i];
    require(start <= within.total(), "the counts overrun the buffers");
    return each;
  }

  bool ok = true;

 private:
  PyObject* const* next_;
};

void free_object(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  PyObject_Free(self);
  Py_DECREF(type);
}

struct SegmentObject {
  PyObject_HEAD
  char* memory;
  pid_t owner;  // A forked child does not have the mapping.
  Segment segment;
};

Segment& segment_of(PyObject* self) { return reinterpret_cast<SegmentObject*>(self)->segment; }

// Run `body` without the GIL, taking it back now and then so that Ctrl-C can end a wait.
template <class Body>
PyObject* run(Segment& segment, Body body) {
  PyThreadState* thread = PyEval_SaveThread();
  segment.context = thread;
  Status status = body();
  PyEval_RestoreThread(thread);
  if (status == Status::Ok) Py_RETURN_TRUE;
  if (status == Status::Differ) Py_RETURN_FALSE;
  if (status == Status::Aborted) PyErr_SetString(PyExc_ConnectionError, "the wait was aborted");
  return nullptr;
}

bool signal_raised(void* thread) {
  PyEval_RestoreThread(static_cast<PyThreadState*>(thread));
  bool raised = PyErr_CheckSignals() < 0;
  PyEval_SaveThread();
  return raised;
}

PyObject* segment_new(PyTypeObject* type, PyObject* args, PyObject*) {
  int fd, rank, size, crowded;
  Py_ssize_t slot_bytes;
  if (!PyArg_ParseTuple(args, "iiinp", &fd, &rank, &size, &slot_bytes, &crowded)) return nullptr;
  if (rank < 0 || rank >= size || size > kMaxRanks || slot_bytes < 16 * size || slot_bytes % 64) {
    PyErr_SetString(PyExc_ValueError, "not a valid segment layout");
    return nullptr;
  }
  size_t bytes = Segment::bytes_for(size, slot_bytes);
  if (lseek(fd, 0, SEEK_END) < off_t(bytes)) {
    return PyErr_Format(PyExc_OSError, "the segment is smaller than the %zu bytes needed", bytes);
  }
  void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
  if (memory == MAP_FAILED) return PyErr_SetFromErrno(PyExc_OSError);
  madvise(memory, bytes, MADV_DONTFORK);
  auto* self = reinterpret_cast<SegmentObject*>(PyType_GenericAlloc(type, 0));
  if (!self) {
    munmap(memory, bytes);
    return nullptr;
  }
  self->memory = static_cast<char*>(memory);
  self->owner = getpid();
  new (&self->segment) Segment(self->memory, rank, size, slot_bytes);
  self->segment.crowded = crowded;
  self->segment.interrupted = signal_raised;
  return reinterpret_cast<PyObject*>(self);
}

void segment_dealloc(PyObject* object) {
  auto* self = reinterpret_cast<SegmentObject*>(object);
  if (self->owner == getpid()) {
    munmap(self->memory, Segment::bytes_for(self->segment.size, self->segment.slot_bytes));
  }
  free_object(object);
}

PyObject* segment_agree(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  Segment& segment = segment_of(self);
  Arguments a(args, given, 2);
  Signature signature{a.number(), a.number()};
  if (!a.ok) return nullptr;
  return run(segment, [&] { return segment.barrier(&signature); });
}

// A whole collective, as `native.call` packs it. The running count of each tensor's elements
// follows. Where nothing is reduced, the elements are bytes.
struct Call {
  enum class Kind : int32_t { Allreduce, Broadcast, Allgather, Count } kind;
  int32_t root;
  Reduction reduction;
};

Status perform(Segment& segment, const Call& call, const Spans& source, const Spans& target,
               Signature signature) {
  if (call.kind == Call::Kind::Allreduce) return allreduce(segment, call.reduction, source, target, &signature);
  const bool gathers = call.kind == Call::Kind::Allgather;
  uint64_t counts[kMaxRanks];
  for (int peer = 0; peer < segment.size; ++peer) counts[peer] = gathers || peer == call.root ? source.total() : 0;
  signature.digest += source.total();  // An allgather's digest leaves out the number of rows.
  return allgather(segment, gathers ? &source : nullptr, counts, target, 0, &signature);
}

PyObject* segment_agree_and_run(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  Segment& segment = segment_of(self);
  const size_t length = given < 5 ? 1 : (given - 3) / 2;
  Arguments a(args, given, 3 + 2 * length);
  Signature signature{a.number(), a.number()};
  const char* packed = a.exactly<char>(sizeof(Call) + length * sizeof(uint64_t));
  if (!a.ok) return nullptr;
  const Call& call = *reinterpret_cast<const Call*>(packed);
  const uint64_t* ends = reinterpret_cast<const uint64_t*>(packed + sizeof call);
  a.require(uint32_t(call.kind) < uint32_t(Call::Kind::Count) && is_valid(call.reduction), "not a valid call");
  a.require(call.kind != Call::Kind::Allgather || length == 1, "an allgather takes one tensor");

  Span* spans = PyMem_New(Span, 2 * length);  // The sources, then the targets.
  if (!spans) return PyErr_NoMemory();
  for (size_t i = 0; i < 2 * length; ++i) {
    const size_t tensor = i % length;
    spans[i] = {a.address(), ends[tensor]};
    a.require(spans[i].data || ends[tensor] == (tensor ? ends[tensor - 1] : 0), "a tensor has no memory");
  }
  if (call.kind == Call::Kind::Allgather) spans[length].end *= segment.size;
  PyObject* agreed = !a.ok ? nullptr : run(segment, [&] {
    return perform(segment, call, {spans, length, size_of(call.reduction.in)},
                   {spans + length, length, size_of(call.reduction.out)}, signature);
  });
  PyMem_Free(spans);
  return agreed;
}

PyObject* segment_allreduce(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  Segment& segment = segment_of(self);
  Arguments a(args, given, 3);
  Reduction reduction = a.reduction();
  Spans source = a.spans(size_of(reduction.in)), target = a.spans(size_of(reduction.out));
  bool alike = source.length == target.length;
  for (size_t i = 0; alike && i < source.length; ++i) alike = source.spans[i].end == target.spans[i].end;
  if (!a.require(alike, "source and target are split differently")) return nullptr;
  return run(segment, [&] { return allreduce(segment, reduction, source, target, nullptr); });
}

PyObject* segment_reducescatter(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  Segment& segment = segment_of(self);
  Arguments a(args, given, 5);
  Reduction reduction = a.reduction();
  Spans source = a.spans(size_of(reduction.in));
  uint64_t start = a.number();
  const uint64_t* counts = a.counts(segment.size, source, start);
  Spans target = a.spans(size_of(reduction.out));
  if (!a.require(a.ok && counts[segment.rank] <= target.total(), "the target is too short")) return nullptr;
  return run(segment, [&] { return reducescatter(segment, reduction, source, start, counts, target); });
}

PyObject* segment_allgather(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  Segment& segment = segment_of(self);
  Arguments a(args, given, 5);
  uint64_t width = a.number();
  Spans source = a.spans(width), target = a.spans(width);
  uint64_t start = a.number();
  const uint64_t* counts = a.counts(segment.size, target, start);
  a.require(a.ok && (!source.length || counts[segment.rank] <= source.total()), "the source is too short");
  if (!a.require(width >= 1 && width <= 16, "not a valid element size")) return nullptr;
  const Spans* own = source.length ? &source : nullptr;
  return run(segment, [&] { return allgather(segment, own, counts, target, start, nullptr); });
}

PyObject* segment_alltoall(PyObject* self, PyObject* const* args, Py_ssize_t given) {
  Segment& segment = segment_of(self);
  Arguments a(args, given, 3);
  const char* source = a.address();
  const uint64_t* bytes = a.exactly<uint64_t>(size_t(segment.size) * segment.size);
  char* target = a.address();
  if (!a.ok) return nullptr;
  return run(segment, [&] { return alltoall(segment, source, bytes, target); });
}

PyObject* segment_swap(PyObject* self, PyObject* message) {
  Segment& segment = segment_of(self);
  Arguments a(&message, 1, 1);
  size_t length;
  const char* data = a.array<char>(length);
  if (!a.require(length <= segment.slot_bytes - sizeof length, "the message is too long")) return nullptr;
  memcpy(segment.outbox(), &length, sizeof length);
  memcpy(segment.outbox() + sizeof length, data, length);
  PyObject* passed = run(segment, [&] { return segment.barrier(); });
  if (!passed) return nullptr;
  Py_DECREF(passed);
  PyObject* messages = PyList_New(segment.size);
  for (int peer = 0; messages && peer < segment.size; ++peer) {
    memcpy(&length, segment.inbox(peer), sizeof length);
    PyObject* item = length <= segment.slot_bytes - sizeof length
                         ? PyBytes_FromStringAndSize(segment.inbox(peer) + sizeof length, length)
                         : PyErr_Format(PyExc_ConnectionError, "the ranks are out of step");
    if (item) PyList_SetItem(messages, peer, item);
    else Py_CLEAR(messages);
  }
  return messages;
}

PyObject* segment_set_eager(PyObject* self, PyObject* eager) {
  segment_of(self).eager = eager == Py_True;
  Py_RETURN_NONE;
}

PyObject* segment_awaited(PyObject* self, PyObject*) {
  return PyBool_FromLong(segment_of(self).awaited());
}

PyObject* segment_abort(PyObject* self, PyObject*) {
  segment_of(self).abort();
  Py_RETURN_NONE;
}

struct HeartbeatObject {
  PyObject_HEAD
  pid_t owner;  // A forked child does not have the thread.
  Heartbeat heartbeat;
};

PyObject* heartbeat_new(PyTypeObject* type, PyObject* args, PyObject*) {
  Heartbeat::Options o;
  if (!PyArg_ParseTuple(args, "iiiiiii", &o.listener, &o.accepted_fd, &o.interval_ms, &o.busy_after,
                        &o.patience, &o.signal, &o.stack_fd)) {
    return nullptr;
  }
  auto* self = reinterpret_cast<HeartbeatObject*>(PyType_GenericAlloc(type, 0));
  if (!self) return nullptr;
  self->owner = getpid();
  if (int error = (new (&self->heartbeat) Heartbeat())->start(o)) {
    Py_DECREF(reinterpret_cast<PyObject*>(self));
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
  }
  return reinterpret_cast<PyObject*>(self);
}

void heartbeat_dealloc(PyObject* object) {
  auto* self = reinterpret_cast<HeartbeatObject*>(object);
  if (self->owner == getpid()) self->heartbeat.stop();
  free_object(object);
}

PyObject* heartbeat_tick(PyObject* self, PyObject*) {
  reinterpret_cast<HeartbeatObject*>(self)->heartbeat.tick();
  Py_RETURN_NONE;
}

PyObject* heartbeat_add(PyObject* self, PyObject* args) {
  int socket;
  if (!PyArg_ParseTuple(args, "i", &socket)) return nullptr;
  if (!reinterpret_cast<HeartbeatObject*>(self)->heartbeat.add(socket, true)) return PyErr_NoMemory();
  Py_RETURN_NONE;
}

PyObject* heartbeat_remove(PyObject* self, PyObject* args) {
  int socket;
  if (!PyArg_ParseTuple(args, "i", &socket)) return nullptr;
  reinterpret_cast<HeartbeatObject*>(self)->heartbeat.remove(socket);
  Py_RETURN_NONE;
}

PyObject* heartbeat_stop(PyObject* self, PyObject*) {
  reinterpret_cast<HeartbeatObject*>(self)->heartbeat.stop();
  Py_RETURN_NONE;
}

PyObject* module_reduce(PyObject*, PyObject* const* args, Py_ssize_t given) {
  Arguments a(args, given, 5);
  Reduction reduction = a.reduction();
  size_t inputs, weighted;
  const char* const* in = a.array<const char*>(inputs);
  const double* weights = a.array<double>(weighted);
  char* target = a.address();
  uint64_t count = a.number();
  if (!a.require(inputs && (!weighted || weighted == inputs), "one weight for each input")) return nullptr;
  Py_BEGIN_ALLOW_THREADS
  reduce(reduction, {target, in, weighted ? weights : nullptr, int(inputs)}, count);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

PyObject* module_quantize(PyObject*, PyObject* const* args, Py_ssize_t given) {
  Arguments a(args, given, 7);
  int bits = a.bits();
  Quantize operands{a.floats(), a.floats(), a.floats(), a.address(), a.number(), float(a.real())};
  if (!a.ok) return nullptr;
  Py_BEGIN_ALLOW_THREADS
  quantize(bits, operands);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

PyObject* module_dequantize(PyObject*, PyObject* const* args, Py_ssize_t given) {
  Arguments a(args, given, 6);
  int bits = a.bits();
  Dequantize operands{a.address(), a.number(), a.floats(), a.number(), a.number() != 0};
  if (!a.ok) return nullptr;
  Py_BEGIN_ALLOW_THREADS
  dequantize(bits, operands);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

PyObject* module_dequantize_into(PyObject*, PyObject* const* args, Py_ssize_t given) {
  Arguments a(args, given, 6);
  int bits = a.bits();
  const char* packet = a.address();
  Dtype dtype = a.floating_type();
  Spans target = a.spans(size_of(dtype));
  uint64_t start = a.number(), count = a.number();
  if (!a.require(start + count <= target.total(), "the count overruns the buffers")) return nullptr;
  Py_BEGIN_ALLOW_THREADS
  dequantize_into(bits, packet, dtype, target, start, count);
  Py_END_ALLOW_THREADS
  Py_RETURN_NONE;
}

PyObject* module_first_non_finite(PyObject*, PyObject* const* args, Py_ssize_t given) {
  Arguments a(args, given, 2);
  Dtype dtype = a.floating_type();
  Spans list = a.spans(size_of(dtype));
  if (!a.ok) return nullptr;
  size_t index;
  Py_BEGIN_ALLOW_THREADS
  index = first_non_finite(dtype, list);
  Py_END_ALLOW_THREADS
  return PyLong_FromSize_t(index);
}

// False for an object that the framework cannot describe, or that has no memory.
bool describe(PyObject* capsule, PyObject* object, dlpack::Tensor& tensor) {
  auto* interface = static_cast<dlpack::Interface*>(PyCapsule_GetPointer(capsule, dlpack::kCapsuleName));
  if (interface && interface->major == 1 && interface->describe && !interface->describe(object, &tensor)) {
    return tensor.data && tensor.axes <= dlpack::kMostAxes;
  }
  PyErr_Clear();
  return false;
}

PyObject* module_form_of(PyObject*, PyObject* const* args, Py_ssize_t given) {
  if (!Arguments(args, given, 2).ok) return nullptr;
  dlpack::Tensor tensor;
  if (!describe(args[0], args[1], tensor) || !dlpack::is_contiguous(tensor)) Py_RETURN_NONE;
  int64_t words[dlpack::kMostWords];
  return PyBytes_FromStringAndSize(reinterpret_cast<char*>(words), dlpack::spell(tensor, false, words) * 8);
}

PyObject* module_layouts_of(PyObject*, PyObject* const* args, Py_ssize_t given) {
  Arguments a(args, given, 3);
  if (!a.require(a.ok && PyList_Check(args[2]), "not a list")) return nullptr;
  const Py_ssize_t length = PyList_Size(args[2]);
  int64_t* words = PyMem_New(int64_t, length * dlpack::kMostWords);
  if (!words) return PyErr_NoMemory();
  Py_ssize_t used = 0, index = 0;
  for (dlpack::Tensor tensor; index < length; ++index) {
    PyObject* item = PyList_GetItem(args[2], index);
    if (reinterpret_cast<PyObject*>(Py_TYPE(item)) != args[1] || !describe(args[0], item, tensor)) break;
    used += dlpack::spell(tensor, true, words + used);
  }
  PyObject* result =
      index < length ? Py_NewRef(Py_None) : PyBytes_FromStringAndSize(reinterpret_cast<char*>(words), used * 8);
  PyMem_Free(words);
  return result;
}

PyObject* module_segment_bytes(PyObject*, PyObject* const* args, Py_ssize_t given) {
  Arguments a(args, given, 2);
  uint64_t size = a.number(), slot_bytes = a.number();
  return a.ok ? PyLong_FromSize_t(Segment::bytes_for(int(size), slot_bytes)) : nullptr;
}

PyObject* module_isas(PyObject*, PyObject*) {
  int length = 0;
  while (isa_name(length)) ++length;
  PyObject* names = PyList_New(length);
  for (int i = 0; names && i < length; ++i) {
    if (PyObject* name = PyUnicode_FromString(isa_name(i))) PyList_SetItem(names, i, name);
    else Py_CLEAR(names);
  }
  return names;
}

PyObject* module_isa(PyObject*, PyObject*) { return PyUnicode_FromString(current_isa()); }

PyObject* module_use_isa(PyObject*, PyObject* name) {
  const char* text = PyUnicode_AsUTF8AndSize(name, nullptr);
  return text ? PyBool_FromLong(use_isa(text)) : nullptr;
}

#define FAST(name, function) {name, (PyCFunction)(void (*)())function, METH_FASTCALL, nullptr}

PyMethodDef segment_methods[] = {
    FAST("agree", segment_agree),
    FAST("agree_and_run", segment_agree_and_run),
    FAST("allreduce", segment_allreduce),
    FAST("reducescatter", segment_reducescatter),
    FAST("allgather", segment_allgather),
    FAST("alltoall", segment_alltoall),
    {"swap", segment_swap, METH_O, nullptr},
    {"set_eager", segment_set_eager, METH_O, nullptr},
    {"awaited", segment_awaited, METH_NOARGS, nullptr},
    {"abort", segment_abort, METH_NOARGS, nullptr},
    {},
};

PyMethodDef heartbeat_methods[] = {
    {"tick", heartbeat_tick, METH_NOARGS, nullptr},
    {"add", heartbeat_add, METH_VARARGS, nullptr},
    {"remove", heartbeat_remove, METH_VARARGS, nullptr},
    {"stop", heartbeat_stop, METH_NOARGS, nullptr},
    {},
};

PyMethodDef module_methods[] = {
    FAST("reduce", module_reduce),
    FAST("quantize", module_quantize),
    FAST("dequantize", module_dequantize),
    FAST("dequantize_into", module_dequantize_into),
    FAST("first_non_finite", module_first_non_finite),
    FAST("form_of", module_form_of),
    FAST("layouts_of", module_layouts_of),
    FAST("segment_bytes", module_segment_bytes),
    {"isas", module_isas, METH_NOARGS, nullptr},
    {"isa", module_isa, METH_NOARGS, nullptr},
    {"use_isa", module_use_isa, METH_O, nullptr},
    {},
};

bool add_type(PyObject* module, const char* name, int bytes, newfunc make, destructor destroy,
              PyMethodDef* methods) {
  PyType_Slot slots[] = {
      {Py_tp_new, (void*)make}, {Py_tp_dealloc, (void*)destroy}, {Py_tp_methods, methods}, {}};
  PyType_Spec spec = {name, bytes, 0, Py_TPFLAGS_DEFAULT, slots};
  PyObject* type = PyType_FromSpec(&spec);
  bool added = type && PyModule_AddType(module, reinterpret_cast<PyTypeObject*>(type)) == 0;
  Py_XDECREF(type);
  return added;
}

PyModuleDef definition = {
    PyModuleDef_HEAD_INIT, "_core", nullptr, -1, module_methods, nullptr, nullptr, nullptr, nullptr};

}  // namespace
}  // namespace roundel

PyMODINIT_FUNC PyInit__core() {
  using namespace roundel;
  PyObject* module = PyModule_Create(&definition);
  if (module && PyModule_AddIntConstant(module, "INTERFACE", kInterface) == 0 &&
      add_type(module, "roundel._kernels._core.Segment", sizeof(SegmentObject), segment_new,
               segment_dealloc, segment_methods) &&
      add_type(module, "roundel._kernels._core.Heartbeat", sizeof(HeartbeatObject), heartbeat_new,
               heartbeat_dealloc, heartbeat_methods)) {
    return module;
  }
  Py_XDECREF(module);
  return nullptr;
}

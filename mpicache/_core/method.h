// A method whose body is a C function, which gets its arguments as the interpreter has them.
// A Cython function with *args and **kwargs would build a tuple and a dict, at the cost of a small call.

#include <Python.h>

typedef PyObject *(*Body)(PyObject *data, PyObject *const *arguments, Py_ssize_t count, PyObject *names);

typedef struct {
    PyObject_HEAD
    vectorcallfunc vectorcall;
    Body body;
    PyObject *data, *attributes, *weak_references;
} CompiledMethod;

static PyObject *method_call(PyObject *self, PyObject *const *arguments, size_t count, PyObject *names) {
    CompiledMethod *method = (CompiledMethod *)self;
    return method->body(method->data, arguments, PyVectorcall_NARGS(count), names);
}

static PyObject *method_bind(PyObject *self, PyObject *instance, PyObject *owner) {
    return instance && instance != Py_None ? PyMethod_New(self, instance) : Py_NewRef(self);
}

static void method_free(PyObject *self) {
    PyObject_ClearWeakRefs(self);
    Py_XDECREF(((CompiledMethod *)self)->data);
    Py_XDECREF(((CompiledMethod *)self)->attributes);
    PyObject_Free(self);
}

// As a function, it is pickled by its name.
static PyObject *method_reduce(PyObject *self, PyObject *unused) { return PyObject_GetAttrString(self, "__qualname__"); }

static PyMethodDef method_methods[] = {{"__reduce__", method_reduce, METH_NOARGS}, {NULL}};
static PyGetSetDef method_properties[] = {{"__dict__", PyObject_GenericGetDict, PyObject_GenericSetDict}, {NULL}};

static PyTypeObject CompiledMethodType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "mpicache._core.native.CompiledMethod",
    .tp_basicsize = sizeof(CompiledMethod),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_HAVE_VECTORCALL | Py_TPFLAGS_METHOD_DESCRIPTOR,
    .tp_vectorcall_offset = offsetof(CompiledMethod, vectorcall),
    .tp_dictoffset = offsetof(CompiledMethod, attributes),
    .tp_weaklistoffset = offsetof(CompiledMethod, weak_references),
    .tp_call = PyVectorcall_Call,
    .tp_descr_get = method_bind,
    .tp_dealloc = method_free,
    .tp_methods = method_methods,
    .tp_getset = method_properties,
};

static PyObject *new_method(void *body, PyObject *data) {
    CompiledMethod *method = PyType_Ready(&CompiledMethodType) ? NULL : PyObject_New(CompiledMethod, &CompiledMethodType);
    if (method) {
        method->vectorcall = method_call;
        method->body = (Body)body;
        method->data = Py_NewRef(data);
        method->attributes = method->weak_references = NULL;
    }
    return (PyObject *)method;
}

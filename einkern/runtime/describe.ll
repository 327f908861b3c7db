; Telling one call's arguments from another's. `%record->field` is the address of a field of a structure in records.py.

declare ptr @PyBytes_FromStringAndSize(ptr, i64)
declare ptr @PyMem_Malloc(i64)
declare void @PyMem_Free(ptr)
declare i64 @PyLong_AsLongLongAndOverflow(ptr, ptr)
declare ptr @PyLong_FromVoidPtr(ptr)
declare ptr @PyObject_CallOneArg(ptr, ptr)
declare void @PyErr_Clear()

@py.none = external global i8
@py.bool = external global i8
@py.int = external global i8
@py.float = external global i8
@numpy.ndarray = external global i8

; Another library's arrays, read through DLPack's C exchange interface. Zeros until one is registered.
@guest = global [$GUEST_BYTES x i8] zeroinitializer, align 8

define internal i1 @is_guest(ptr %type) {
  %guest = getelementptr i8, ptr @guest, i64 0
  %main = load ptr, ptr %guest->type
  %other = load ptr, ptr %guest->subtype
  %is_main = icmp eq ptr %type, %main
  %is_other = icmp eq ptr %type, %other
  %either = or i1 %is_main, %is_other
  ret i1 %either
}

; Fills %tensor and returns where its elements begin, or null if they are not aligned, on the host or a CUDA device.
define internal ptr @view_guest(ptr %object, ptr %tensor) {
entry:
  %guest = getelementptr i8, ptr @guest, i64 0
  %view = load ptr, ptr %guest->view
  %status = call i32 %view(ptr %object, ptr %tensor)
  %refused = icmp ne i32 %status, 0
  br i1 %refused, label %fail, label %check
check:
  %base = load ptr, ptr %tensor->data
  %offset = load i64, ptr %tensor->byte_offset
  %data = getelementptr i8, ptr %base, i64 %offset
  %bits = load i8, ptr %tensor->bits
  %size = lshr i8 %bits, 3
  %mask = sub i8 %size, 1
  %low = ptrtoint ptr %data to i8
  %excess = and i8 %low, %mask
  %aligned = icmp eq i8 %excess, 0
  %device = load i32, ptr %tensor->device_type
  %on_host = icmp eq i32 %device, 1
  %on_gpu = icmp eq i32 %device, 2
  %is_known = or i1 %on_host, %on_gpu
  %usable = and i1 %aligned, %is_known
  %result = select i1 %usable, ptr %data, ptr null
  ret ptr %result
fail:
  call void @PyErr_Clear()
  ret ptr null
}

; Stores what `%question(%object)` returns, which is True or False.
define internal void @write_answer(ptr %question, ptr %object, ptr %cell) {
entry:
  %answer = call ptr @PyObject_CallOneArg(ptr %question, ptr %object)
  store ptr %answer, ptr %cell
  call void @Py_DecRef(ptr %answer)
  %failed = icmp eq ptr %answer, null
  br i1 %failed, label %fail, label %done
fail:
  call void @PyErr_Clear()
  br label %done
done:
  ret void
}

define internal ptr @write_layout(ptr %cells, i32 %rank.narrow, ptr %shape, ptr %strides) {
  %rank = zext i32 %rank.narrow to i64
  store i64 %rank, ptr %cells
  %bytes = mul i64 %rank, 8
  %shape.cells = getelementptr i64, ptr %cells, i64 1
  call ptr @memcpy(ptr %shape.cells, ptr %shape, i64 %bytes)
  %strides.cells = getelementptr i64, ptr %shape.cells, i64 %rank
  call ptr @memcpy(ptr %strides.cells, ptr %strides, i64 %bytes)
  %end = getelementptr i64, ptr %strides.cells, i64 %rank
  ret ptr %end
}

; Writes an item's type, and an array's dtype, rank, shape and strides. Returns where the next item goes, or null if
; this one cannot go to a launcher as it is.
define internal ptr @write_cells(ptr %object, ptr %cells) {
entry:
  %overflow = alloca i32
  %tensor = alloca [$TENSOR_BYTES x i8], align 8
  %type = load ptr, ptr %object->type
  store ptr %type, ptr %cells
  %dtype.cell = getelementptr i64, ptr %cells, i64 1
  %after_dtype = getelementptr i64, ptr %cells, i64 2
  %is_array = icmp eq ptr %type, @numpy.ndarray
  br i1 %is_array, label %array.layout, label %not_array
array.layout:
  %array = getelementptr i8, ptr %object, i64 0
  %dtype = load ptr, ptr %array->dtype
  %code = load i64, ptr %dtype->code
  %flags = load i32, ptr %array->flags
  %writable.flag = and i32 %flags, 1024 ; NPY_ARRAY_WRITEABLE
  %writable = icmp ne i32 %writable.flag, 0
  %read_only = xor i64 %code, -1
  %marked = select i1 %writable, i64 %code, i64 %read_only
  store i64 %marked, ptr %dtype.cell
  %rank = load i32, ptr %array->rank
  %shape = load ptr, ptr %array->shape
  %strides = load ptr, ptr %array->strides
  %end = call ptr @write_layout(ptr %after_dtype, i32 %rank, ptr %shape, ptr %strides)
  %aligned.flag = and i32 %flags, 256 ; NPY_ARRAY_ALIGNED
  %aligned = icmp ne i32 %aligned.flag, 0
  %array.end = select i1 %aligned, ptr %end, ptr null
  ret ptr %array.end
not_array:
  %is_guest = call i1 @is_guest(ptr %type)
  br i1 %is_guest, label %guest.view, label %number
guest.view:
  %data = call ptr @view_guest(ptr %object, ptr %tensor)
  %usable = icmp ne ptr %data, null
  %guest.rank = load i32, ptr %tensor->rank
  %has_room = icmp ule i32 %guest.rank, $MOST_AXES
  %both = select i1 %usable, i1 %has_room, i1 false
  br i1 %both, label %guest.layout, label %number
guest.layout:
  %guest.code.narrow = load i32, ptr %tensor->code ; with its bits and lanes
  %guest.code = zext i32 %guest.code.narrow to i64
  store i64 %guest.code, ptr %dtype.cell
  %guest.shape = load ptr, ptr %tensor->shape
  %guest.strides = load ptr, ptr %tensor->strides
  %first.cell = call ptr @write_layout(ptr %after_dtype, i32 %guest.rank, ptr %guest.shape, ptr %guest.strides)
  %second.cell = getelementptr i64, ptr %first.cell, i64 1
  %guest = getelementptr i8, ptr @guest, i64 0
  %first = load ptr, ptr %guest->first_question
  %second = load ptr, ptr %guest->second_question
  call void @write_answer(ptr %first, ptr %object, ptr %first.cell)
  call void @write_answer(ptr %second, ptr %object, ptr %second.cell)
  ; A GPU has other kernels for an array that does not start on a multiple of 16 bytes.
  %device = load i64, ptr %tensor->device_type ; with its number
  %device.type = trunc i64 %device to i32
  %on_gpu = icmp eq i32 %device.type, 2
  %low = ptrtoint ptr %data to i4
  %is_odd = icmp ne i4 %low, 0
  %is_marked = and i1 %on_gpu, %is_odd
  %device.odd = xor i64 %device, -1
  %place = select i1 %is_marked, i64 %device.odd, i64 %device
  %device.cell = getelementptr i64, ptr %second.cell, i64 1
  store i64 %place, ptr %device.cell
  %guest.end = getelementptr i64, ptr %device.cell, i64 1
  ret ptr %guest.end
number:
  %is_int = icmp eq ptr %type, @py.int
  br i1 %is_int, label %int, label %other
int:
  call i64 @PyLong_AsLongLongAndOverflow(ptr %object, ptr %overflow)
  %excess = load i32, ptr %overflow
  %fits = icmp eq i32 %excess, 0
  %int.end = select i1 %fits, ptr %dtype.cell, ptr null
  ret ptr %int.end
other:
  %is_float = icmp eq ptr %type, @py.float
  %is_bool = icmp eq ptr %type, @py.bool
  %is_none = icmp eq ptr %object, @py.none
  %is_number = or i1 %is_float, %is_bool
  %known = or i1 %is_number, %is_none
  %other.end = select i1 %known, ptr %dtype.cell, ptr null
  ret ptr %other.end
}

; describe(items: tuple) -> bytes | None. It allocates room for the most that the items could need.
define ptr @describe(ptr %self, ptr %items) {
entry:
  %count = call i64 @PyTuple_Size(ptr %items)
  %room = mul i64 %count, $MOST_ITEM_BYTES
  %first = call ptr @PyMem_Malloc(i64 %room)
  br label %next
next:
  %i = phi i64 [0, %entry], [%i.next, %item]
  %cells = phi ptr [%first, %entry], [%cells.next, %item]
  %failed = icmp eq ptr %cells, null
  br i1 %failed, label %unknown, label %more
more:
  %writing = icmp slt i64 %i, %count
  br i1 %writing, label %item, label %done
item:
  %object = call ptr @PyTuple_GetItem(ptr %items, i64 %i)
  %cells.next = call ptr @write_cells(ptr %object, ptr %cells)
  %i.next = add i64 %i, 1
  br label %next
unknown:
  call void @PyMem_Free(ptr %first)
  call void @Py_IncRef(ptr @py.none)
  ret ptr @py.none
done:
  %start = ptrtoint ptr %first to i64
  %end = ptrtoint ptr %cells to i64
  %bytes = sub i64 %end, %start
  %description = call ptr @PyBytes_FromStringAndSize(ptr %first, i64 %bytes)
  call void @PyMem_Free(ptr %first)
  ret ptr %description
}

define internal ptr @data_of(ptr %object) {
entry:
  %tensor = alloca [$TENSOR_BYTES x i8], align 8
  %type = load ptr, ptr %object->type
  %is_guest = call i1 @is_guest(ptr %type)
  br i1 %is_guest, label %guest.data, label %array.data
guest.data:
  %viewed = call ptr @view_guest(ptr %object, ptr %tensor)
  ret ptr %viewed
array.data:
  %array = getelementptr i8, ptr %object, i64 0
  %data = load ptr, ptr %array->data
  ret ptr %data
}

; address(array) -> int
define ptr @address(ptr %self, ptr %array) {
  %data = call ptr @data_of(ptr %array)
  %number = call ptr @PyLong_FromVoidPtr(ptr %data)
  ret ptr %number
}

! A reaction front travels along a line of cells. For its first steps the simulation integrates the chemistry, and trains
! a network on the outcome. After that the network takes its place. A second simulation goes on without it, to compare.
program front
  use, intrinsic :: iso_c_binding
  use surrogate
  implicit none

  integer(c_int64_t), parameter :: cells = 400
  integer, parameter :: units = 16, steps = 1200, lessons = 200, updates = 10, threads = 1
  real(c_float), parameter :: diffusion = 0.25

  real(c_float) :: u(cells), exact(cells), change(cells), weights(units, 3)
  real(c_float) :: mean(units, 3) = 0, square(units, 3) = 0, error
  integer(c_int8_t), allocatable, target :: workspace(:)
  integer :: step, update, i

  allocate (workspace(max(reaction_workspace(cells, threads), reaction_backward_workspace(cells, threads))))
  weights = reshape([(sin(2.4 * i), i = 1, size(weights))], shape(weights))
  u = [(merge(1, 0, i <= 20), i = 1, cells)]
  exact = u

  do step = 1, steps
    u = diffused(u)
    if (step <= lessons) then
      change = chemistry(u)
      do update = 1, updates
        call learn((step - 1) * updates + update, error)
      end do
      if (mod(step, 50) == 0) print '(a, i0, a, es8.2)', 'step ', step, ': largest error ', error
    else
      call check(reaction(cells, u, weights, change, c_loc(workspace), threads))
    end if
    u = u + change

    exact = diffused(exact)
    exact = exact + chemistry(exact)
  end do
  print '(a, f0.1, a, f0.1, a)', 'the front is at cell ', sum(u), ' with the network, and at ', sum(exact), ' without'
  deallocate (workspace)

contains

  function diffused(old)
    real(c_float), intent(in) :: old(cells)
    real(c_float) :: diffused(cells)
    diffused = old + diffusion * (eoshift(old, 1, old(cells)) - 2 * old + eoshift(old, -1, old(1)))
  end function diffused

  ! The change over one time step, in many small ones.
  elemental function chemistry(before)
    real(c_float), intent(in) :: before
    real(c_float) :: chemistry, now
    integer :: substep
    chemistry = 0
    do substep = 1, 50
      now = before + chemistry
      if (now > 1e-20) chemistry = chemistry + 0.01 * now * (1 - now) * (now - 0.2)
    end do
  end function chemistry

  ! One step of Adam on the squared error.
  subroutine learn(number, largest)
    integer, intent(in) :: number
    real(c_float), intent(out) :: largest
    real(c_float) :: guess(cells), u_gradient(cells), gradient(units, 3), rate
    call check(reaction(cells, u, weights, guess, c_loc(workspace), threads))
    call check(reaction_backward(cells, u, weights, guess - change, u_gradient, gradient, c_loc(workspace), threads))
    mean = 0.9 * mean + 0.1 * gradient
    square = 0.999 * square + 0.001 * gradient**2
    rate = 0.01 * (1 - real(number) / (lessons * updates))
    weights = weights - rate * mean / (sqrt(square / (1 - 0.999**number)) + 1e-8)
    largest = maxval(abs(guess - change))
  end subroutine learn

  subroutine check(status)
    integer(c_int), intent(in) :: status
    character(kind=c_char), pointer :: text(:)
    integer :: length
    if (status == 0) return
    call c_f_pointer(reaction_error(status), text, [huge(1)])
    length = 0
    do while (text(length + 1) /= c_null_char)
      length = length + 1
    end do
    print '(*(a))', text(:length)
    error stop 1
  end subroutine check

end program front

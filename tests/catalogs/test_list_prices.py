import csv
import io
from contextlib import suppress

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpufleet.catalogs import price_csv
from gpufleet.catalogs.list_prices import ListPrices
from gpufleet.errors import UsageError
from gpufleet.model import Node, cards
from tests.support.requirements import third_party

seeded = settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))

# The real files' columns, with made-up prices.
AWS = """\
InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,SpotPrice,Region,AvailabilityZone,Arch
p5.48xlarge,H100,8.0,192.0,2048.0,"{'Name': 'H100', 'Count': 8}",55.5,20.0,us-east-1,use1-az1,x86_64
p5.48xlarge,H100,8.0,192.0,2048.0,"{'Name': 'H100', 'Count': 8}",55.5,30.0,us-east-1,use1-az2,x86_64
p5.48xlarge,H100,8.0,192.0,2048.0,"{'Name': 'H100', 'Count': 8}",60.125,0.00,eu-north-1,eun1-az1,x86_64
g6.xlarge,L4,1.0,4.0,16.0,,0.8,,us-east-1,use1-az1,x86_64
m5.large,,,2.0,8.0,,0.1,0.05,us-east-1,use1-az1,x86_64
"""
AZURE = """\
InstanceType,AcceleratorName,AcceleratorCount,vCPUs,MemoryGiB,GpuInfo,Price,SpotPrice,Region,Generation
Standard_NV6ads_A10_v5,A10,0.167,6.0,55.0,A10,0.45,0.1,eastus,V2
"""
GCP = """\
InstanceType,vCPUs,MemoryGiB,AcceleratorName,AcceleratorCount,GpuInfo,Region,AvailabilityZone,Price,SpotPrice
a2-ultragpu-1g,12.0,170.0,,,,us-central1,us-central1-a,1.0,0.5
a3-highgpu-8g,208.0,1872.0,,,,us-central1,us-central1-a,9.0,3.0
a3-highgpu-8g,208.0,1872.0,,,,us-east4,us-east4-a,9.0,3.0
a3-megagpu-8g,208.0,1872.0,,,,us-central1,us-central1-a,9.0,3.0
n1-standard-8,8.0,30.0,,,,us-central1,us-central1-a,0.4,0.1
,,,A100,1,A100,us-central1,us-central1-a,3.0,1.0
,,,A100-80GB,1,A100-80GB,us-central1,us-central1-a,4.0,
,,,H100,8,H100,us-central1,us-central1-a,78.0,20.0
,,,H100-MEGA,8,H100-MEGA,us-central1,us-central1-a,82.0,21.0
,,,T4,1,T4,us-central1,us-central1-a,0.35,0.1
,,,T4,2,T4,us-central1,us-central1-a,0.7,0.2
"""


def node(instance_type, region, model="H100-SXM", count=8, spot=False):
    held = None if count is None else cards(free=count)
    return Node(
        provider="p",
        key="n",
        name="n",
        instance_type=instance_type,
        region=region,
        gpu_model=model,
        cards=held,
        spot=spot,
    )


P5 = node("p5.48xlarge", "us-east-1")


def cache_as_skypilot(home, folder, text):
    (home / ".sky/catalogs" / folder).mkdir(parents=True)
    (home / ".sky/catalogs" / folder / "vms.csv").write_text(text)


@pytest.fixture
def prices_in(tmp_path):
    def prices_in(content):
        (tmp_path / "vms.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
        return ListPrices([tmp_path / "vms.csv"], search_skypilot=False)

    return prices_in


@pytest.mark.parametrize(
    ("asked", "price"),
    [
        (P5, 55.5),
        (node("p5.48xlarge", "us-east-1", count=None), 55.5),
        (node("p5.48xlarge", "eu-north-1"), 60.125),
        (node("p5.48xlarge", "us-east-1", spot=True), 25),
        (node("p5.48xlarge", "eu-north-1", spot=True), None),
        (node("p5.48xlarge", "ap-south-1"), None),
        (node("p5.48xlarge", None), None),
        (node("g6.xlarge", None, "L4", 1), 0.8),
        (node("m5.large", "us-east-1", None, 0), 0.1),
        (node("m5.large", "us-east-1"), None),
        (node("k3s", None), None),
        (node(None, None), None),
        (node("standard_nv6ads_a10_v5", "EastUS", "A10", 1), 0.45),
        (node("a3-highgpu-8g", "us-central1"), 87),
        (node("a3-highgpu-8g", "us-central1", spot=True), 23),
        (node("a3-megagpu-8g", "us-central1"), 91),
        (node("a2-ultragpu-1g", "us-central1", "A100", 1), 5),
        (node("n1-standard-8", "us-central1", "T4", 2), 1.1),
        (node("a2-ultragpu-1g", "us-central1", "A100", 1, spot=True), None),
        (node("a3-highgpu-8g", "us-east4"), None),
        (node("a3-highgpu-8g", "us-central1", count=None), None),
        (node("a3-highgpu-8g", "us-central1", count=0), None),
        (node("n1-standard-8", "us-central1", None, 1), None),
    ],
)
def test_a_price_covers_the_gpus_or_is_unknown(home, asked, price):
    for cloud, text in {"aws": AWS, "azure": AZURE, "gcp": GCP}.items():
        cache_as_skypilot(home, f"v8/{cloud}", text)
    prices = ListPrices([], search_skypilot=True)
    assert (prices.price(asked), prices.errors) == (price, ())


def test_configured_files_come_first_then_skypilots_newest(home, tmp_path):
    cache_as_skypilot(home, "v9/aws", AWS.replace("55.5", "9"))
    cache_as_skypilot(home, "v10/aws", AWS.replace("55.5", "10"))
    (tmp_path / "ours.csv").write_text("InstanceType,AcceleratorName,Price\np5.48xlarge,H100,40")
    assert ListPrices([], search_skypilot=False).price(P5) is None
    assert ListPrices([], search_skypilot=True).price(P5) == 10
    assert ListPrices([tmp_path / "ours.csv"], search_skypilot=True).price(P5) == 40


def test_a_file_of_skypilots_that_is_not_needed_is_not_parsed(home):
    cache_as_skypilot(home, "v8/another", "not,a,price,file")
    cache_as_skypilot(home, "v8/aws", AWS)
    prices = ListPrices([], search_skypilot=True)
    assert (prices.price(P5), prices.errors) == (55.5, ())


def resaved(delimiter=",", price=str, **options):
    header, *rows = csv.reader(io.StringIO(AWS))
    saved = io.StringIO()
    for row in rows:
        row[2] = row[2].removesuffix(".0")
        row[6:8] = [cell and price(cell) for cell in row[6:8]]
    csv.writer(saved, delimiter=delimiter, **options).writerows([header, *rows])
    return saved.getvalue()


SAVED_BY_SPREADSHEETS = {
    "bom": AWS.encode("utf-8-sig"),
    "utf-16 and tabs": resaved("\t").encode("utf-16"),
    "semicolons": "sep=;\n" + resaved(";"),
    "semicolons and decimal commas": resaved(";", lambda cell: cell.replace(".", ",") + "\xa0$"),
    "quoted decimal commas": resaved(price=lambda cell: cell.replace(".", ",")),
    "dollar signs": resaved(price=lambda cell: f" ${cell} ", quoting=csv.QUOTE_ALL),
    "title and footer": f"Prix d'été\n,,\n\n{AWS},,\nChecked in May\n".encode("cp1252"),
    "typed header": AWS.replace("InstanceType", " instance type").replace(",Price", ",PRICE ($/h)"),
    "one price retyped": AWS.replace("55.5", '"55,50"').replace("60.125", "60.1250"),
    "joined files": AWS + AWS,
}


@pytest.mark.parametrize("way", SAVED_BY_SPREADSHEETS)
def test_a_spreadsheets_copy_gives_the_same_prices(prices_in, way):
    prices = prices_in(SAVED_BY_SPREADSHEETS[way])
    assert (prices.price(P5), prices.price(node("p5.48xlarge", "eu-north-1")), prices.errors) == (
        55.5,
        60.125,
        (),
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            AWS.replace("55.5", "€55.5"),
            "vms.csv:2: '€55.5' is not a count or US dollars written like 12.50. Left out: 2 rows.",
        ),
        (AWS.replace("55.5", '"55,500"'), "vms.csv:2: '55,500' could have decimals or thousands"),
        (AWS.replace("55.5", "-55.5"), "vms.csv:2: '-55.5' is not"),
        (AWS.replace("55.5", "55,5"), "vms.csv:2: the row has 12 cells, and the header 11"),
        (AZURE.replace(",V2", ',"V2') + AZURE, "vms.csv:2: a quote is not closed"),
        (AZURE + '"' + "x" * 200_000, "vms.csv:3: this is not valid CSV"),
        (AWS.replace(",Price", ",Price (EUR)"), "has no column named Price"),
        (AWS.replace(",SpotPrice", ",Price"), "vms.csv:1: there are two Price columns"),
        (AWS.splitlines()[0], "has no rows"),
        (b"PK\x03\x04\0\0", "is not a text file"),
    ],
    ids=range(10),
)
def test_what_cannot_be_read_is_reported_and_never_guessed(prices_in, text, message):
    prices = prices_in(text)
    assert prices.price(P5) is None
    (error,) = prices.errors
    assert message in error


def test_one_bad_row_or_file_does_not_cost_the_rest(tmp_path):
    (tmp_path / "vms.csv").write_text(AWS.replace("0.8,", "#REF!,"))
    prices = ListPrices([tmp_path / "absent.csv", tmp_path / "vms.csv"], search_skypilot=False)
    assert len(prices.errors) == 2
    assert prices.price(P5) == 55.5


def test_a_file_with_too_many_rows_is_refused(prices_in, monkeypatch):
    monkeypatch.setattr(price_csv, "MAX_ROWS", 3)
    assert "more than the limit of 3 rows" in prices_in(AWS).errors[0]


def test_skypilots_own_files_are_read():
    prices = ListPrices(
        [third_party(f"reference/prices/{n}.csv") for n in ("lambda", "vast", "fluidstack")],
        search_skypilot=False,
    )
    assert prices.price(node("gpu_8x_h100_sxm5", "us-east-1")) == 31.92
    assert prices.price(node("H100_NVLINK_80GB::8", "FINLAND")) == 23.92
    assert prices.errors == ()


@seeded
@given(
    st.lists(st.integers(1, 10**7), min_size=1, max_size=4),
    st.sampled_from([2, 4]),
    st.sampled_from(".,"),
    st.sampled_from(";\t|"),
)
def test_any_prices_survive_either_decimal_mark(amounts, decimals, mark, delimiter):
    written = [f"{amount / 10**decimals:.{decimals}f}" for amount in amounts]
    lines = ["InstanceType;AcceleratorName;Price", *(f"a;b;{price.replace('.', mark)}" for price in written)]
    rows, faults = price_csv.parse_rows("\n".join(lines).replace(";", delimiter), "f")
    assert ([row.price for row in rows], faults) == ([float(price) for price in written], [])


@settings(seeded, max_examples=300)
@given(st.text('019.,;"$e- \n', max_size=20))
def test_any_text_gives_positive_prices_or_a_message(text):
    with suppress(UsageError):
        rows, faults = price_csv.parse_rows(f"InstanceType,AcceleratorName,Price\na,b,{text}", "f")
        assert rows or faults
        assert all(row.price is None or 0 < row.price < float("inf") for row in rows)
